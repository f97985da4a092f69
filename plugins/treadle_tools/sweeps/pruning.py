"""The callback that ends a trial which is behind the others."""

from __future__ import annotations

import contextlib
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from treadle.contracts.callback import Callback
from treadle.errors import Refused
from treadle.store.folder import RunFolder

if TYPE_CHECKING:
    from treadle.loop.context import Context

PRUNED = "Pruned:"
"""How a pruned run's message begins."""


@dataclass(kw_only=True)
class Prune(Callback):
    """Ends a run that is worse than the median of the runs beside it at the same share of theirs.

    It needs no word from the sweep, so it works wherever the folders are shared.
    """

    metric: str = "val/loss"
    mode: Literal["min", "max"] = "min"
    after: float = 0.2
    """The share of the run that is always trained."""
    until: float = 0.75
    """Past this share, finishing costs little and gives a result."""
    peers: int = 2
    """The fewest other runs that must have come as far."""

    def on_log(self, ctx: Context) -> None:
        share = ctx.step / ctx.steps
        if not (ctx.is_main and self.metric in ctx.metrics and self.after <= share <= self.until):
            return
        twentieth = ctx.step * 20 // ctx.steps
        if twentieth == getattr(self, "_judged", None):
            return
        self._judged = twentieth
        beside = (RunFolder(path) for path in ctx.folder.path.parent.iterdir())
        others = [self._value_at(folder, share) for folder in beside if folder != ctx.folder]
        if len(known := [value for value in others if value is not None]) < self.peers:
            return
        own, median = ctx.metrics[self.metric], statistics.median(known)
        if own > median if self.mode == "min" else own < median:
            ctx.request_stop(
                f"{PRUNED} {self.metric} is {own:.4f}, and the median of {len(known)} other trials "
                f"was {median:.4f}."
            )

    def _value_at(self, folder: RunFolder, share: float) -> float | None:
        """Between two measurements, this interpolates."""
        before = None
        with contextlib.suppress(Refused, OSError):
            if not (steps := folder.status().get("steps")):
                return None
            for row in folder.iter_metrics(self.metric):
                at, value = row["step"] / steps, float(row[self.metric])
                if at < share:
                    before = (at, value)
                elif before is None or at == share:
                    return value
                else:
                    return float(value + (before[1] - value) * (at - share) / (at - before[0]))
        return None
