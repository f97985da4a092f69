"""A config's components, built, and the numbers that follow from them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from treadle import tools
from treadle.contracts.component import Component
from treadle.contracts.hardware import Hardware
from treadle.errors import Refused, did_you_mean
from treadle.plan.inherited import inherited_codec
from treadle.plan.stages import later_stages
from treadle.store.folder import REPAIR

if TYPE_CHECKING:
    from treadle.config.resolved import Config
    from treadle.config.settings import Run, Train
    from treadle.contracts.adapter import Adapter
    from treadle.contracts.callback import Callback
    from treadle.contracts.dataset import Dataset, Prepared, Samples, Split
    from treadle.contracts.launcher import Launcher
    from treadle.contracts.model import Model
    from treadle.contracts.objective import Objective
    from treadle.contracts.optimizer import Optimizer
    from treadle.contracts.schedule import Schedule
    from treadle.contracts.stage import Stage
    from treadle.contracts.strategy import Layout, Strategy
    from treadle.contracts.tokenizer import Codec, Tokenizer
    from treadle.nn import Network
    from treadle.store.folder import RunFolder


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """What a run will do. Properties are worked out on first use, and resolve each `auto`."""

    config: Config
    data: Dataset
    tokenizer: Tokenizer
    model: Model
    objective: Objective
    optimizer: Optimizer
    schedule: Schedule
    strategy: Strategy
    launcher: Launcher
    callbacks: Mapping[str, Callback]
    train: Train
    run: Run
    codec: Codec | None = None
    """Set once the data is prepared, as is `prepared`."""
    prepared: Prepared | None = None
    assumed_hardware: Hardware | None = None
    assumed_shape: tuple[int, int] | None = None
    assumed_vocab_size: int | None = None
    """What preflight plans with when the tokenizer can't be read."""
    assumed_network: Network | None = None
    """Another plan's `network`, where it would be the same and is slow to build again."""
    assumed_layout: Layout | None = None
    is_frozen: bool = False
    """Whether this is one of another plan's `frozen_plans`."""

    @classmethod
    def of(cls, config: Config, **known: Any) -> Plan:
        return cls(config=config, **{slot: config.build(slot) for slot in config.tree}, **known)

    @classmethod
    def open(cls, folder: RunFolder, config: Config | None = None) -> Plan:
        """The plan of a prepared run on this machine, with the run's own tokenizer and model.

        `config` stands in for the stored one. If its data differs, `prepared` is None.
        """
        if (prepared := folder.prepared()) is None:
            raise Refused(f"{folder.path} has not been prepared, so it has no tokenizer yet.")
        stored = folder.config()
        config = config or stored
        plan = cls.of(config, assumed_hardware=Hardware.detect())
        try:
            codec = plan.tokenizer.load(folder.tokenizer)
        except Refused as error:
            raise Refused(f"{error}\n{REPAIR}") from None
        return plan.replace(
            codec=codec,
            model=plan.model.load(folder.path / "model"),
            prepared=prepared if config.tree["data"] == stored.tree["data"] else None,
        )

    def replace(self, **changes: Any) -> Plan:
        return dataclasses.replace(self, **changes)

    def components(self) -> Iterator[tuple[str, Component]]:
        """Every component with its key, nested ones too."""
        for slot in self.config.tree:
            yield from _components(slot, getattr(self, slot))

    def key_of(self, component: Component) -> str:
        """What overrides call one of this plan's components, such as `callbacks.checkpoint`."""
        return next(key for key, known in self.components() if known is component)

    @cached_property
    def stages(self) -> Mapping[str, Stage]:
        """The stages that follow `train`, by name, in the order in which they run."""
        return later_stages(self.run.stages)

    @cached_property
    def hardware(self) -> Hardware:
        return self.assumed_hardware or self.launcher.hardware() or Hardware.detect()

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The number of nodes, and of ranks on each."""
        return self.assumed_shape or self.launcher.shape(self.hardware)

    @property
    def world_size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def layout(self) -> Layout:
        return self.assumed_layout or self.strategy.layout(self)

    @cached_property
    def known_codec(self) -> Codec | None:
        """The codec, even before the data is prepared, unless it is yet to be fitted on that."""
        if known := self.codec or self.inherited_codec:
            return known
        return None if self.tokenizer.fits else self.tokenizer.build(())

    @cached_property
    def inherited_codec(self) -> Codec | None:
        """That of `run.parent`, if the run takes it over."""
        return inherited_codec(self.config, self.tokenizer)

    @cached_property
    def vocab_size(self) -> int:
        """An estimate until the data is prepared."""
        if codec := self.codec or self.inherited_codec:
            return codec.size
        return self.assumed_vocab_size or self.tokenizer.estimate_size()

    @cached_property
    def network(self) -> Network:
        """The network on the meta device, for its shapes and structure."""
        if self.assumed_network is not None:
            return self.assumed_network
        return self.build_network()

    @cached_property
    def adapter(self) -> Adapter | None:
        """All that changes the model's own network: an adapter, frozen weights, or both."""
        return self.model.adaptation(self)

    @cached_property
    def base_network(self) -> Network:
        """`network` without the adapter, as the model's own methods expect it."""
        return self.network if self.adapter is None else self.build_network(adapted=False)

    def build_network(self, adapted: bool = True) -> Network:
        """A new network on the meta device, with its weights tied."""
        from treadle.nn.meta import on_meta

        vocab_size = self.vocab_size
        with on_meta():
            network = self.model.build(vocab_size, self.longest_seq_len)
        network.tie()
        if adapted and self.adapter is not None:
            with on_meta():
                self.adapter.attach(network, self.model)
        return network.requires_grad_(False) if self.is_frozen else network

    @cached_property
    def frozen_plans(self) -> Mapping[str, Plan]:
        """For each other model that the objective consults, this plan with that model instead."""
        models = {} if self.is_frozen else self.objective.frozen_models()
        return {
            name: self.replace(model=model, is_frozen=True, assumed_network=None)
            for name, model in models.items()
            if model is not None
        }

    def prepare_frozen(self) -> dict[str, str]:
        """Download the weights of `frozen_plans`, and return their fingerprints by name."""
        assert self.codec is not None
        found = {}
        for name, other in self.frozen_plans.items():
            try:
                found[name] = other.model.prepare(self.codec) or ""
            except Refused as error:
                cause = str(error).removeprefix("model.pretrained: ")
                raise Refused(f"objective.{name}: {cause}") from None
        return found

    @property
    def keeps_start(self) -> bool:
        """Whether the objective consults the run's own starting model."""
        return not self.is_frozen and None in self.objective.frozen_models().values()

    @cached_property
    def unsaved(self) -> frozenset[str]:
        """The tensors that checkpoints leave out, because the starting weights give them."""
        if self.adapter is None:
            return frozenset()
        parameters = self.network.named_parameters(remove_duplicate=False)
        return frozenset(name for name, parameter in parameters if not parameter.requires_grad)

    @cached_property
    def parameter_count(self) -> int:
        """Of the model itself, without an adapter's."""
        return sum(parameter.numel() for parameter in self.base_network.parameters())

    def flops_per_token(self, seq_len: int) -> float:
        """Forward and backward, in sequences of `seq_len` tokens."""
        network = self.network
        if seq_len != self.longest_seq_len:
            train = dataclasses.replace(self.train, seq_len=seq_len, phases={})
            network = self.replace(train=train).build_network()
        return network.structure.flops_per_token or 6 * self.parameter_count

    @cached_property
    def trained_count(self) -> int:
        """The parameters that training changes."""
        return sum(p.numel() for p in self.network.parameters() if p.requires_grad)

    @property
    def precision(self) -> Literal["fp32", "bf16", "fp8"]:
        if self.train.precision != "auto":
            return self.train.precision
        needs_bf16 = self.optimizer.weight_precision == "bf16"
        return "bf16" if needs_bf16 or self.hardware.capability >= (8, 0) else "fp32"

    @property
    def compile(self) -> bool:
        return self.hardware.kind == "cuda" if self.train.compile == "auto" else self.train.compile

    @property
    def cuda_graphs(self) -> bool:
        """They need weights that stay in one place, and compiled blocks without collectives."""
        on_gpu = self.hardware.kind == "cuda"
        return self.train.cuda_graphs and on_gpu and self.compile and self.layout.is_whole

    @property
    def rank_batch(self) -> int:
        """The sequences that each rank runs in a step."""
        return math.ceil(self.train.global_batch / self.layout.data_ranks)

    @cached_property
    def micro_batch(self) -> int:
        """The sequences in each micro-batch: at most `train.micro_batch`, and evened out."""
        most = self.train.micro_batch
        most = tools.memory.best_micro_batch(self) if most == "auto" else most
        return math.ceil(self.rank_batch / math.ceil(self.rank_batch / most))

    def memory(self, micro_batch: int | None = None) -> tools.memory.Memory:
        """An estimate of each rank's peak memory."""
        return tools.memory.estimate(self, micro_batch or self.micro_batch)

    @property
    def step_tokens(self) -> int:
        return self.train.global_batch * self.train.seq_len

    @property
    def longest_seq_len(self) -> int:
        return max([self.train.seq_len, *(p.seq_len or 0 for p in self.train.phases.values())])

    @cached_property
    def start(self) -> tools.phases.Start:
        """The step, tokens and places in the data that the run takes over from `run.parent`."""
        return tools.phases.start_of(self)

    @cached_property
    def stretches(self) -> Sequence[tools.phases.Stretch]:
        """The run's steps, divided wherever a phase starts or ends. Empty if `steps` is None."""
        return tools.phases.stretches(self)

    @cached_property
    def steps(self) -> int | None:
        """The length of the run. Given in epochs, it is unknown until the data is prepared."""
        return self.train.steps or (self.stretches[-1].last_step if self.stretches else None)

    def stretch_at(self, step: int) -> tools.phases.Stretch:
        return next((s for s in self.stretches if step <= s.last_step), self.stretches[-1])

    def tokens_at(self, step: int) -> int:
        """The tokens trained on by the end of `step`."""
        stretch = self.stretch_at(step)
        return stretch.tokens_before + (step - stretch.first_step + 1) * stretch.step_tokens

    def sized(self, global_batch: int, seq_len: int) -> Plan:
        """For the shapes and the memory of a phase's steps. Ask it nothing about the whole run."""
        if (global_batch, seq_len) == (self.train.global_batch, self.train.seq_len):
            return self
        most = self.train.micro_batch
        if most != "auto" and seq_len > self.train.seq_len:  # No more tokens at once than before.
            most = max(1, most * self.train.seq_len // seq_len)
        train = dataclasses.replace(
            self.train, global_batch=global_batch, seq_len=seq_len, micro_batch=most
        )
        return self.replace(train=train, assumed_network=self.network, assumed_layout=self.layout)

    @property
    def eval_every(self) -> int:
        """Steps between validations, or 0 for none between the first and the last."""
        if self.train.eval_every is not None:
            return self.train.eval_every
        return max((self.steps or 0) // 10, self.train.log_every)

    def unknown_metric(self, name: str) -> str | None:
        """Why this run won't record a metric called `name`, or None if it may."""
        own = ("loss", "grad_norm", "lr", "tokens", *self.network.structure.metrics)
        own += tuple(self.objective.metric_names())
        known = {f"train/{metric}" for metric in own}
        known |= {"perf/tokens_per_s", "perf/mfu", "perf/peak_gib"}
        known |= {metric for hooks in self.callbacks.values() for metric in hooks.metric_names()}
        if self.train.eval_tokens != 0:
            sources = (
                self.samples("validation").sources() if self.prepared else [name.split("/")[-1]]
            )
            for metric in ("loss", "bits_per_byte", *self.objective.metric_names()):
                known |= {f"val/{metric}", *(f"val/{metric}/{source}" for source in sources)}
        return (
            None if name in known else f"no metric is called '{name}'. {did_you_mean(name, known)}"
        )

    def samples(self, split: Split) -> Samples:
        """A split of the prepared data. Only the training split's order depends on the seed."""
        assert self.prepared is not None and self.codec is not None, "the data isn't prepared yet"
        window = self.objective.window(self.train.seq_len)
        seed = self.run.seed if split == "train" else 0
        return self.data.open(self.prepared, self.codec, split, window, seed)


def _components(key: str, value: object) -> Iterator[tuple[str, Component]]:
    if isinstance(value, Component):
        yield key, value
    children: Any = ()
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    elif isinstance(value, Component) or dataclasses.is_dataclass(value):
        children = getattr(value, "__dict__", {}).items()
    for name, child in list(children):
        if not str(name).startswith("_"):
            yield from _components(f"{key}.{name}", child)
