"""Tells a spike in the training loss from its ordinary noise."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

_WINDOW, _RECENT = 50, 10
"""How many healthy steps are remembered, and how many of them give the present level."""


@dataclass(kw_only=True)
class SpikeDetector:
    """Is shown every step's loss in order. What it finds depends on those losses alone.

    A loss is high if it is above   level + max(rise, deviations × noise).
    The level is the median of the recent healthy losses. The noise is their standard deviation,
    estimated from the changes between steps, so that the fall of the loss doesn't count as noise.
    """

    rise: float = 0.5
    deviations: float = 8.0
    healthy: list[float] = field(default_factory=list)
    first: int | None = None
    """While the loss is high: the step since which it has been."""

    def observe(self, step: int, loss: float) -> bool:
        """Whether this loss is high."""
        if math.isfinite(loss) and loss <= self._threshold():
            self.healthy = [*self.healthy, loss][-_WINDOW:]
            self.first = None
            return False
        if self.first is None:
            self.first = step
        return True

    def forget(self) -> None:
        """The losses so far say nothing about the next ones, as when a phase begins."""
        self.healthy, self.first = [], None

    @property
    def level(self) -> float:
        if not self.healthy:
            return math.nan
        # The lower of the two, so that a loss which creeps up doesn't take the level along.
        return min(statistics.median(self.healthy[-_RECENT:]), statistics.median(self.healthy))

    def _threshold(self) -> float:
        if len(self.healthy) < _RECENT:  # Too few to know the noise.
            return 2 * max(self.healthy, default=math.inf) + self.rise
        changes = [abs(after - before) for before, after in pairwise(self.healthy)]
        # Two normal values differ by a median of 0.954 standard deviations.
        noise = statistics.median(changes) / 0.954
        return self.level + max(self.rise, self.deviations * noise)

    def state_dict(self) -> dict[str, Any]:
        return {"healthy": self.healthy, "first": self.first}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.healthy, self.first = state["healthy"], state["first"]
