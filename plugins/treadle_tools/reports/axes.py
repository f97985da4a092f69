"""A chart's axis: where a value lies along it, and its ticks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    """With `log`, `low` and `high` are exponents of ten."""
    log: bool = False

    @classmethod
    def over(cls, values: Sequence[float], log: bool, margin: float) -> Axis:
        """`margin` is the share of the values' range to leave free at each end."""
        low, high = (math.log10(v) if log else v for v in (min(values), max(values)))
        is_flat = high - low <= 1e-9 * abs(high)
        room = (abs(high) * 0.05 or 1) if is_flat else (high - low) * margin
        return cls(low - room, high + room, log)

    def share(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end."""
        return ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        """Round numbers: 1, 2 or 5 times a power of ten, or multiples of one such."""
        low, high = (10**self.low, 10**self.high) if self.log else (self.low, self.high)
        if self.log and self.high - self.low >= 0.8:
            decades = range(math.floor(self.low), math.ceil(self.high) + 1)
            factors = (1, 2, 5) if self.high - self.low < 2.4 else (1,)
            found = [f * 10.0**d for d in decades for f in factors if low <= f * 10.0**d <= high]
            return found[:: len(found) // 8 + 1]
        unit = 10 ** math.floor(math.log10((high - low) / 6))
        step = next(f * unit for f in (1, 2, 5, 10) if (high - low) / (f * unit) <= 6)
        return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
