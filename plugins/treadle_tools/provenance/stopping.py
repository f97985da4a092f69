"""The callback that ends a replay."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.contracts.callback import Callback
from treadle.store import skips
from treadle.store.folder import RunFolder

if TYPE_CHECKING:
    from treadle.loop.context import Context


def results_by_step(folder: RunFolder) -> dict[int, dict[str, Any]]:
    """The metrics that follow from a run's recipe, and not from the clock."""
    found: dict[int, dict[str, Any]] = {}
    for row in folder.iter_metrics():
        kept = {name: value for name, value in row.items() if name.startswith(("train/", "val/"))}
        found.setdefault(row["step"], {}).update(kept)
    return found


def unequal(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name, value in then.items() if now.get(name, value) != value]


@dataclass(kw_only=True)
class StopReplay(Callback):
    """Stops at `step`, or at the first difference. A shorter run would have another schedule."""

    original: str
    step: int

    def on_start(self, ctx: Context) -> None:
        self._expected = results_by_step(RunFolder(Path(self.original))) if ctx.is_main else {}
        for skip in skips.read(Path(self.original)):
            ctx.skip_samples(range(skip.start, skip.stop), skip.reason)

    def on_step_end(self, ctx: Context) -> None:
        if ctx.step >= self.step:
            ctx.request_stop("The replay goes no further.")

    def on_log(self, ctx: Context) -> None:
        if unequal(self._expected.get(ctx.step, {}), ctx.metrics):
            ctx.request_stop("The replay differs.")
