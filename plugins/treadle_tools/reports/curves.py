"""A run's metrics as curves of a few hundred points, read in one pass and in bounded memory."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.store.folder import RunFolder
from treadle_tools.reports.scanning import is_number
from treadle_tools.reports.summary import Summary

_SMOOTHING = 25
"""Smoothing averages over this fraction of a curve, a twenty-fifth, on either side of a point."""


class Place(NamedTuple):
    """How far a run had come."""

    step: float
    tokens: float
    seconds: float
    """Spent on training steps, as the throughput tells: not on validation, or between resumes."""


class Point(NamedTuple):
    place: Place
    value: float


@dataclass(frozen=True)
class _Stretch:
    """Consecutive measurements of one metric."""

    first: Point
    lowest: Point
    highest: Point
    last: Point
    total: float
    size: int

    def joined(self, later: _Stretch) -> _Stretch:
        return _Stretch(
            first=self.first,
            lowest=min(self.lowest, later.lowest, key=lambda point: point.value),
            highest=max(self.highest, later.highest, key=lambda point: point.value),
            last=later.last,
            total=self.total + later.total,
            size=self.size + later.size,
        )


class Curve:
    """Keeps at most `most` stretches, an even number. When there are as many, neighbours merge."""

    def __init__(self, most: int) -> None:
        self._most, self._size = most, 1
        self._stretches: list[_Stretch] = []
        self._places: list[Place] = []
        self._values: list[float] = []

    def add(self, place: Place, value: float) -> None:
        self._places.append(place)
        self._values.append(value)
        if len(self._values) < self._size:
            return
        self._stretches = whole = self._all_stretches()
        self._places, self._values = [], []
        if len(whole) == self._most:
            self._stretches = list(map(_Stretch.joined, whole[::2], whole[1::2]))
            self._size *= 2

    def points(self) -> list[Point]:
        """Both ends, and the lowest and highest of each stretch, so that a spike survives."""
        stretches = self._all_stretches()
        extremes = {point for each in stretches for point in (each.lowest, each.highest)}
        return sorted(extremes | {stretches[0].first, stretches[-1].last})

    def smoothed(self) -> list[Point]:
        """A centred moving average, whose window narrows at the ends. Empty for a short curve."""
        stretches = self._all_stretches()
        if not (widest := len(stretches) // _SMOOTHING):
            return []
        points = []
        for index, stretch in enumerate(stretches):
            reach = min(widest, index, len(stretches) - 1 - index)
            window = stretches[index - reach : index + reach + 1]
            ends = zip(stretch.first.place, stretch.last.place, strict=True)
            middle = Place(*((start + end) / 2 for start, end in ends))
            points.append(Point(middle, sum(s.total for s in window) / sum(s.size for s in window)))
        return points

    def typical(self) -> float:
        """The median of the stretches' means."""
        means = sorted(stretch.total / stretch.size for stretch in self._all_stretches())
        return means[len(means) // 2]

    def _all_stretches(self) -> list[_Stretch]:
        """With the one that is still being filled."""
        if not (values := self._values):
            return self._stretches
        indices = (0, values.index(min(values)), values.index(max(values)), -1)
        first, lowest, highest, last = (Point(self._places[i], values[i]) for i in indices)
        return [*self._stretches, _Stretch(first, lowest, highest, last, sum(values), len(values))]


def read_curves(run: Summary, most: int) -> dict[str, Curve]:
    """By metric, with at most `most` stretches each."""
    curves: dict[str, Curve] = defaultdict(lambda: Curve(most))
    with contextlib.suppress(OSError):  # The summary already says that the run is damaged.
        rows = RunFolder(run.path).iter_metrics()
        for place, row in _placed(rows, run):
            for name, value in row.items():
                if name not in ("step", "train/tokens") and is_number(value):
                    curves[name].add(place, value)
    return dict(curves)


def _placed(rows: Iterable[dict[str, Any]], run: Summary) -> Iterator[tuple[Place, dict[str, Any]]]:
    """seconds = the sum, over the rows with a throughput, of tokens since the last ÷ throughput."""
    timed = place = Place(run.first_step, run.tokens_at(run.first_step), 0.0)
    for row in rows:
        step, tokens, rate = row["step"], row.get("train/tokens"), row.get("perf/tokens_per_s")
        if not is_number(step):
            continue
        if tokens is None or not is_number(tokens):  # A row that holds only a callback's metrics.
            tokens = place.tokens + run.tokens_at(step) - run.tokens_at(place.step)
        elif timed.step == run.first_step:  # A parent's steps may have been of another size.
            own = run.tokens_at(step) - run.tokens_at(run.first_step)
            timed = Place(run.first_step, tokens - own, 0.0)
        if rate is not None and is_number(rate) and rate > 1e-9:
            timed = place = Place(step, tokens, timed.seconds + (tokens - timed.tokens) / rate)
        else:
            place = Place(step, tokens, timed.seconds)
        yield place, row
