"""What callbacks see of a run, and what they may ask of it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from treadle import tools
from treadle.store import rows, skips

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from torch import Tensor

    from treadle.contracts.strategy import Engine
    from treadle.contracts.task import Task
    from treadle.loop.saver import Saver
    from treadle.loop.state import Rank, TrainState
    from treadle.nn import Root
    from treadle.plan.plan import Plan
    from treadle.store.folder import RunFolder
    from treadle_tools.benchmarking.estimates import TaskScores


class RollBack(BaseException):
    """Leaves the loop, on all ranks at once, so that it starts again from a checkpoint."""


class Context:
    """Read its attributes; change the run only through its methods."""

    folder: RunFolder
    fabric: Fabric
    """For the device, the rank and collectives. It knows nothing of how the model is laid out."""
    engine: Engine
    """`engine.parameters` holds this rank's pieces of the weights."""
    steps: int
    error: BaseException | None
    """In `on_close`: what ended the run, if it failed."""

    def __init__(self, state: TrainState, rank: Rank, saver: Saver, root: Root) -> None:
        self._state, self._rank, self._saver, self._root = state, rank, saver, root
        self.folder, self.fabric = rank.folder, rank.peers.fabric
        self.engine, self.steps, self.error = state.engine, state.steps, None

    @property
    def plan(self) -> Plan:
        return self._state.plan

    @property
    def step(self) -> int:
        """Steps taken."""
        return self._state.step

    @property
    def tokens(self) -> int:
        """Tokens trained on."""
        return self._state.tokens

    @property
    def metrics(self) -> dict[str, float]:
        """This step's row of metrics.jsonl so far, alike on all ranks. Most steps have none."""
        return self._state.metrics

    @property
    def finished(self) -> bool:
        """From `on_end` on: whether training is complete."""
        return self._state.finished

    @property
    def skipped(self) -> list[range]:
        """The samples that `skip_samples` has left out of this run so far."""
        return [range(skip.start, skip.stop) for skip in self._state.skips]

    @property
    def rank(self) -> int:
        return self.fabric.global_rank

    @property
    def is_main(self) -> bool:
        """True on the one rank that should print and write files."""
        return self.rank == 0

    @property
    def is_log_step(self) -> bool:
        """Whether this step reads results from the device anyway, so that more reads are free."""
        every = (self.plan.train.log_every, self.plan.eval_every)
        return self.step == self.steps or any(n and self.step % n == 0 for n in every)

    def log(self, metrics: Mapping[str, float | Tensor]) -> None:
        """Add to this step's row, before `on_log`. Rank 0's values are recorded."""
        self._state.requests.logged.update(metrics)

    def log_text(self, name: str, text: str) -> None:
        """Record a piece of text, such as a sample, and pass it to each callback's `on_text`."""
        if self.is_main:
            self.check_writable()
            row = {"step": self.step, "name": name, "text": text}
            rows.append(self.folder.texts_file, row, self.check_writable)
        call_hooks(self, "on_text", name, text)

    def say(self, message: str) -> None:
        """Tell the user something, once."""
        self._rank.say(message)

    def request_save(self) -> None:
        """Save after this step's hooks. A request from any one rank is enough."""
        self._state.requests.save = True

    def expect_saves(self) -> None:
        """Get host memory ready in the background, so that the first save pauses less."""
        self._saver.reserve()

    def request_stop(self, reason: str) -> None:
        """Complete the run at this step. A request from any one rank is enough."""
        self._state.requests.stop_reason = reason

    def skip_samples(self, samples: range, reason: str) -> None:
        """Leave whole steps' samples out of the run for good. All ranks call this together.

        The run's folder records it, so every resume does the same. Unless the run has yet to take
        a step, this doesn't return: callbacks are closed and made anew, and the run resumes from
        its newest checkpoint from before those samples.
        """
        state, skip = self._state, skips.Skip(samples.start, samples.stop, reason)
        if skip in state.skips:
            return
        state.skips.append(skip)
        if self.is_main:
            self.check_writable()
            skips.write(self.folder.path, state.skips)
        if state.step:
            raise RollBack

    def unhurried(self) -> AbstractContextManager[None]:
        """Around slow work: all ranks wait for it, up to `train.slow_work_timeout`."""
        return self._rank.watchdog.unhurried()

    def check_writable(self) -> None:
        """Before changing the run folder: raises if another process has taken the run over."""
        self._rank.lease.check()

    def generate(
        self, prompt: str, max_tokens: int = 64, temperature: float = 0.8, top_k: int | None = 40
    ) -> str:
        """Continue `prompt` with the present weights. All ranks call this together."""
        engine, device = self.engine, self.fabric.device
        return tools.sampling.continue_text(
            engine, self.plan, device, prompt, max_tokens, temperature, top_k
        )

    def score(self, task: Task, chat_template: bool = False) -> TaskScores:
        """Run a task with the present weights. All ranks call this together, and get the same."""
        model = (self.plan, self.engine, self._root, self._rank.peers)
        return tools.benchmarking.in_training(task, chat_template, *model)


def call_hooks(ctx: Context, hook: str, *arguments: Any) -> None:
    for callback in ctx.plan.callbacks.values():
        getattr(callback, hook)(ctx, *arguments)
