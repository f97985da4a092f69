"""The `train` and `run` sections of a recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from treadle.contracts.component import LocalPath, Operational
from treadle.contracts.phases import Phase

Count: TypeAlias = Annotated[int, Field(ge=1)]
Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]

LENGTH_KEYS = ("steps", "tokens", "epochs")
DEFAULT_STEPS = 1000


@dataclass(frozen=True, kw_only=True)
class TrainPhase(Phase):
    """A part of a run with other sizes. One that it leaves out is that of `train`."""

    seq_len: Annotated[int, Field(ge=2)] | None = None
    global_batch: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Train:
    """How long and how to train. Give one of `steps`, `tokens` and `epochs`, or get 1,000 steps."""

    steps: Count | None = None
    """Optimizer steps."""
    tokens: Count | None = None
    """Tokens to train on, rounded up to whole steps."""
    epochs: Positive | None = None
    """Passes over the training split, rounded up to whole steps."""
    seq_len: Annotated[int, Field(ge=2)] = 1024
    """Tokens in a sequence."""
    global_batch: Count = 32
    """Sequences in a step, over all devices."""
    phases: dict[str, TrainPhase] = field(default_factory=dict)
    """By name, parts of the run with a `start`, maybe an `end`, and `seq_len` or `global_batch`."""
    micro_batch: Operational[Count | Literal["auto"]] = "auto"
    """The most sequences that a device runs at once. `auto` picks what should fit."""
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """The type for arithmetic. `auto` is bf16 on a GPU that has it, and otherwise fp32."""
    fp8_head: bool = False
    """With `precision=fp8`, also train the head in FP8. It is faster, and a little less exact."""
    compile: Operational[bool | Literal["auto"]] = "auto"
    """Whether to compile each block. `auto` does on a GPU."""
    cuda_graphs: Operational[bool] = False
    """Replay compiled blocks as CUDA graphs. It pays if the GPU waits for the host's launches."""
    recompute: Operational[Literal["none", "selective", "full"]] = "none"
    """Activations to recompute instead of keeping: all but matmul and attention outputs, or all."""
    clip: Annotated[float, Field(ge=0)] | None = 1.0
    """The largest gradient norm. 0 or null turns clipping off."""
    log_every: Operational[Count] = 10
    """Steps between rows of metrics.jsonl."""
    eval_every: Operational[Annotated[int, Field(ge=0)] | None] = None
    """Steps between validations. Null is a tenth of the run; 0 is only before and after it."""
    eval_tokens: Annotated[int, Field(ge=0)] | None = 1_048_576
    """The size of the fixed subset to validate on. Null is all; 0 turns validation off."""
    deterministic: Operational[bool] = False
    """Use only deterministic GPU kernels, so that a resumed run is bit-identical. Slower."""
    timeout: Operational[Positive] = 600.0
    """Seconds without progress, as in a stuck collective, after which the run ends."""

    @property
    def slow_work_timeout(self) -> float:
        """Seconds for one piece of work that `timeout` doesn't cover, such as compiling."""
        return max(10 * self.timeout, 300)

    @property
    def collective_timeout(self) -> timedelta:
        """For process groups: a backstop that outlasts any wait that the other two allow."""
        return timedelta(seconds=min(2 * self.slow_work_timeout, 7 * 86_400))


@dataclass(frozen=True, kw_only=True)
class Run:
    """Where a run lives and starts."""

    name: Operational[str | None] = None
    """The default is the recipe's name."""
    group: Operational[str | None] = None
    """A label for runs that belong together, which trackers show. A sweep gives its trials one."""
    dir: Operational[LocalPath | None] = None
    """The run folder. The default is `<root>/<name>-<hash of the settings>`."""
    root: Operational[LocalPath | None] = None
    """The default is `$TREADLE_RUNS`, or `runs` in the working directory."""
    cache: Operational[LocalPath | None] = None
    """For prepared data and compiled code. The default is `$TREADLE_CACHE` or ~/.cache/treadle."""
    remote: Operational[str | None] = None
    """A URL, such as `s3://bucket/name`, to which the run is mirrored and from which it resumes."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the order of the data, masks and dropout."""
    stages: Operational[Sequence[str]] = ("prepare", "train")
    """What `treadle train` does: `prepare`, `train`, and any stage plugins, such as `export`."""
    parent: LocalPath | None = None
    """`RUN[:STEP]`: start from that run's checkpoint. `RUN` may be a remote's URL."""
    inherit: Literal["all", "weights"] = "all"
    """What `parent` gives: its weights, optimizer, step and place in the data; or only its weights
    and tokenizer, for a run that starts at step 0."""
