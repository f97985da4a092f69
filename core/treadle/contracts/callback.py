"""The `callbacks` slot: hooks into the loop."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.contracts.component import Component

if TYPE_CHECKING:
    from treadle.loop.context import Context
    from treadle.plan.plan import Plan
    from treadle.store.folder import RunFolder


@dataclass(frozen=True)
class StepLoss:
    step: int
    samples: range
    """The indices of the step's samples in the training split."""
    loss: float
    """NaN if the loss or its gradient wasn't finite, in this step or an earlier one."""


class Callback(Component):
    """Hooks run on every rank, in the order below, and all have defaults.

    Callbacks don't count toward a run's identity: they may be added or dropped on resume.
    """

    def on_start(self, ctx: Context) -> None:
        """The weights and all state are in place. `ctx.step` is 0, or the step resumed from."""

    def on_step_end(self, ctx: Context) -> None:
        """The optimizer has taken step `ctx.step`."""

    def on_losses(self, ctx: Context, losses: Sequence[StepLoss]) -> None:
        """At log steps and before saves: each step's loss since the last call, on all ranks."""

    def on_eval(self, ctx: Context) -> None:
        """Validation has run, and `ctx.metrics` holds its results."""

    def on_log(self, ctx: Context) -> None:
        """`ctx.metrics` has been written to `metrics.jsonl`."""

    def on_text(self, ctx: Context, name: str, text: str) -> None:
        """A callback has called `ctx.log_text`."""

    def on_end(self, ctx: Context) -> None:
        """Training is complete. A save that is requested here is the last."""

    def on_checkpoint(self, ctx: Context) -> None:
        """A checkpoint has become complete, possibly some steps after it was requested."""

    def on_close(self, ctx: Context) -> None:
        """The process is leaving, for any reason (see `ctx.error`). Use no collectives."""

    def on_export(self, folder: RunFolder, plan: Plan, path: Path) -> None:
        """The `export` stage has written `path`. This runs in that stage's one process."""

    def state_dict(self) -> dict[str, Any]:
        """Nested dicts and lists of JSON values, tensors and `Shard`s. Rank 0's values are kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `on_start` on a resume. Tensors are on the CPU, cut for this layout."""

    def metric_names(self) -> Collection[str]:
        """The names that it passes to `ctx.log`, so that preflight knows them."""
        return ()

    def checkpoints_held(self, plan: Plan) -> int | None:
        """If it decides which checkpoints stay: the most on disk at once, for preflight."""
        return None

    def needs_checkpoint_by(self) -> int | None:
        """A step: whoever deletes checkpoints must keep one from then or earlier, if any."""
        return None

    def sync(self, folder: RunFolder, plan: Plan) -> str | None:
        """For `treadle sync`: send a run's record to a tracker, and say where it went."""
        return None
