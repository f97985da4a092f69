"""What callbacks see of a run, and what they may ask of it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from treadle.console import log
from treadle.store import rows

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from torch import Tensor

    from treadle.contracts.strategy import Engine
    from treadle.loop.trainer import Trainer
    from treadle.plan.plan import Plan
    from treadle.store.folder import RunFolder


@dataclass(kw_only=True)
class Context:
    """Read its attributes; change the run only through its methods."""

    plan: Plan
    folder: RunFolder
    fabric: Fabric
    engine: Engine
    """`engine.parameters` holds this rank's pieces of the weights."""
    steps: int
    step: int = 0
    """Steps taken."""
    tokens: int = 0
    """Tokens trained on."""
    metrics: dict[str, float] = field(default_factory=dict)
    """This step's row of metrics.jsonl so far, alike on all ranks. Most steps have none."""
    error: BaseException | None = None
    """In `on_close`: what ended the run, if it failed."""
    finished: bool = False
    """From `on_end` on: whether training is complete."""

    _trainer: Trainer = field(repr=False)
    _logged: dict[str, Any] = field(default_factory=dict, repr=False)
    _wants_save: bool = field(default=False, repr=False)
    _stop_reason: str | None = field(default=None, repr=False)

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
        self._logged.update(metrics)

    def log_text(self, name: str, text: str) -> None:
        """Record a piece of text, such as a sample, and pass it to each callback's `on_text`."""
        if self.is_main:
            self.check_writable()
            row = {"step": self.step, "name": name, "text": text}
            rows.append(self.folder.texts_file, row, self.check_writable)
        self._trainer.call("on_text", name, text)

    def say(self, message: str) -> None:
        """Tell the user something, once."""
        if self.is_main:
            log.info(message)

    def request_save(self) -> None:
        """Save after this step's hooks. A request from any one rank is enough."""
        self._wants_save = True

    def expect_saves(self) -> None:
        """Get host memory ready in the background, so that the first save pauses less."""
        self._trainer.saver.reserve()

    def request_stop(self, reason: str) -> None:
        """Complete the run at this step. A request from any one rank is enough."""
        self._stop_reason = reason

    def unhurried(self) -> AbstractContextManager[None]:
        """Around slow work: while any rank is in it, `train.timeout` doesn't apply."""
        return self._trainer.watchdog.excused()

    def check_writable(self) -> None:
        """Before changing the run folder: raises if another process has taken the run over."""
        self._trainer.lease.check()

    def generate(
        self, prompt: str, max_tokens: int = 64, temperature: float = 0.8, top_k: int | None = 40
    ) -> str:
        """Continue `prompt` with the present weights. All ranks call this together."""
        from treadle.loop.sampling import continue_text

        engine, device = self.engine, self.fabric.device
        return continue_text(engine, self.plan, device, prompt, max_tokens, temperature, top_k)
