"""Splits overrides into those with one value and the axes of a sweep."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from hydra.core.override_parser import types as hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from treadle.config import registry
from treadle.config.overrides import Override, find, split_commas
from treadle.config.recipe import Recipe, to_tree
from treadle.config.schema import Type
from treadle.contracts.component import Mark
from treadle.errors import Refused, did_you_mean

Point: TypeAlias = dict[str, str]
"""For each swept key, a value as it would be typed."""

_FUNCTION = re.compile(r"(choice|range|interval|tag|glob|sort|shuffle|int|float|str|bool)\s*\(.*")
_MOST_VALUES = 100_000


@dataclass(frozen=True)
class Choice:
    values: tuple[str, ...]
    ordered: bool = False
    """Whether neighbours in `values` are alike, as in a range."""

    @property
    def extremes(self) -> Sequence[str]:
        return (self.values[0], self.values[-1]) if self.ordered else self.values

    @property
    def size(self) -> float:
        return len(self.values)

    def at(self, share: float) -> str:
        return self.values[int(share * len(self.values))]

    def __contains__(self, text: str) -> bool:
        return text in self.values


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool = False
    whole: bool = False

    @property
    def extremes(self) -> Sequence[str]:
        return (self.spell(self.low), self.spell(self.high))

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.whole else math.inf

    def at(self, share: float) -> str:
        margin = 0.5 if self.whole else 0  # So that rounding makes the ends as likely as the rest.
        low, high = self.low - margin, self.high + margin
        return self.spell(low * (high / low) ** share if self.log else low + (high - low) * share)

    def spell(self, value: float) -> str:
        """Rounded to a thousandth of the interval or so, which makes commands readable."""
        scale = min(self.high - self.low, value) if self.log else self.high - self.low
        value = round(value, 0 if self.whole else 3 - math.floor(math.log10(scale)))
        value = min(max(value, self.low), self.high)
        return str(int(value)) if self.whole else repr(float(value))

    def __contains__(self, text: str) -> bool:
        try:
            return self.low <= float(text) <= self.high
        except ValueError:
            return False


Axis: TypeAlias = Choice | Interval


@dataclass(frozen=True)
class Space:
    fixed: tuple[str, ...]
    axes: Mapping[str, Axis]
    pairs: Mapping[tuple[str, ...], tuple[Point, ...]] = dataclasses.field(default_factory=dict)
    """For each group of paired keys, the combinations of their values that are tried."""

    @classmethod
    def parse(
        cls, recipe: Recipe, lines: Sequence[str], paired: Sequence[Sequence[str]] = ()
    ) -> Space:
        """Of two lines for one key, the later counts."""
        by_key = {(override := Override.parse(line)).key: (override, line) for line in lines}
        axes: dict[str, Axis] = {}
        example: list[str] = []
        # A swapped slot decides the types of its settings, so shorter keys are read first.
        for override, line in sorted(by_key.values(), key=lambda pair: len(pair[0].path)):
            if override.text is not None:
                expected = find(to_tree(recipe, example, Path.cwd()), override.path)[2]
                if axis := _read_axis(override.key, override.text, expected):
                    axes[override.key] = axis
                    line = f"{override.key}={axis.extremes[0]}"
            example.append(line)
        if "run.dir" in axes:
            raise Refused("run.dir names the sweep's folder, so it takes one value.")
        fixed = tuple(line for key, (_, line) in by_key.items() if key not in axes)
        pairs = _paired_points(paired, axes)
        return cls(fixed, {key: _distinct(axes[key]) for key in by_key if key in axes}, pairs)

    @property
    def dimensions(self) -> dict[str, Axis]:
        """What a search varies: each unpaired key, and for each group a combination's number."""
        found: dict[str, Axis] = {}
        for key, axis in self.axes.items():
            group = next((keys for keys in self.pairs if key in keys), None)
            if group is None:
                found[key] = axis
            else:
                found[",".join(group)] = Choice(tuple(map(str, range(len(self.pairs[group])))))
        return found

    def point(self, coordinates: Mapping[str, str]) -> Point:
        """From a value for each of the `dimensions`."""
        values = dict(coordinates)
        for group, combinations in self.pairs.items():
            values |= combinations[int(coordinates[",".join(group)])]
        return {key: values[key] for key in self.axes}

    def coordinates(self, point: Point) -> dict[str, str]:
        """The reverse of `point`."""
        values = dict(point)
        for group, combinations in self.pairs.items():
            values[",".join(group)] = str(combinations.index({key: point[key] for key in group}))
        return {name: values[name] for name in self.dimensions}

    @property
    def size(self) -> float:
        """The number of different points, which may be infinite."""
        return math.prod(axis.size for axis in self.dimensions.values())

    def grid(self) -> list[Point]:
        lists = {name: a.values for name, a in self.dimensions.items() if isinstance(a, Choice)}
        combinations = itertools.product(*lists.values())
        return [self.point(dict(zip(lists, values, strict=True))) for values in combinations]

    def extremes(self) -> list[Point]:
        """Points that between them hold every choice and both ends of every interval."""
        ends = {name: axis.extremes for name, axis in self.dimensions.items()}
        first = {name: texts[0] for name, texts in ends.items()}
        others = ({name: text} for name, texts in ends.items() for text in texts[1:])
        return [self.point(first), *(self.point(first | other) for other in others)]

    def overrides(self, point: Point) -> list[str]:
        return [*self.fixed, *(f"{key}={text}" for key, text in point.items())]

    def __contains__(self, point: Point) -> bool:
        return (
            point.keys() == self.axes.keys()
            and all(text in self.axes[key] for key, text in point.items())
            and all({key: point[key] for key in keys} in ok for keys, ok in self.pairs.items())
        )


def is_function(text: str) -> bool:
    """Whether a value is spelled as one of Hydra's functions, such as `range(2,5)`."""
    return bool(_FUNCTION.fullmatch(text))


def _read_axis(key: str, text: str, expected: Type) -> Axis | None:
    if any(map(expected.marked, (Mark.PATH, Mark.PATH_OR_NAME))) and os.path.lexists(text):
        return None
    parts = split_commas(text)
    if len(parts) > 1:
        if expected.item and not all(part.startswith("[") or part == "null" for part in parts):
            return None  # Bare commas make a list for a key that takes one.
        return _choice(key, parts)
    if not is_function(text):
        return None
    if text.startswith("choice(") and text.endswith(")"):
        return _choice(key, split_commas(text[len("choice(") : -1]))  # Keeps `1.10` as typed.
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
        sweep: Any = parsed.value()
        if isinstance(sweep, hydra.IntervalSweep):
            return _interval(key, sweep, expected)
        if isinstance(sweep, hydra.Glob):
            names = [plugin.name for plugin in registry.plugins(expected.kind or "")]
            return _choice(key, sweep.filter(names))
        if not parsed.is_sweep_override():
            return None
        sweep.shuffle = False  # The same command must make the same trials.
        values = list(itertools.islice(parsed.sweep_string_iterator(), _MOST_VALUES + 1))
    except (HydraException, ValueError) as error:
        raise Refused(
            f"{key}: can't read {text}: {str(error).splitlines()[0]}. Write a,b,c or range(2,5) or "
            "interval(0,1) or tag(log,interval(1e-4,1e-2)), in quotes for the shell."
        ) from None
    if len(values) > _MOST_VALUES:
        raise Refused(f"{key}: {text} has over {_MOST_VALUES:,} values. Use interval(LOW,HIGH).")
    if not isinstance(sweep, hydra.RangeSweep):
        return _choice(key, values)
    values = [v if v.lstrip("-").isdigit() else f"{float(v):.12g}" for v in values]
    return dataclasses.replace(_choice(key, values), ordered=True)


def _choice(key: str, values: Sequence[str]) -> Choice:
    if not values:
        raise Refused(f"{key}: there are no values to try.")
    if "" in values:
        raise Refused(f"{key}: one of the values is empty. Remove the spare comma or space.")
    return Choice(tuple(values))


def _distinct(axis: Axis) -> Axis:
    if isinstance(axis, Interval):
        return axis
    return dataclasses.replace(axis, values=tuple(dict.fromkeys(axis.values)))


def _paired_points(
    groups: Sequence[Sequence[str]], axes: Mapping[str, Axis]
) -> dict[tuple[str, ...], tuple[Point, ...]]:
    pairs, seen = {}, set()
    for group in groups:
        if len(group) < 2:
            raise Refused("--pair: name two or more keys, as in --pair model.width,model.layers")
        lists = {}
        for key in group:
            if key not in axes:
                raise Refused(
                    f"--pair: {key} isn't given several values. {did_you_mean(key, axes)}"
                )
            if key in seen:
                raise Refused(f"--pair: {key} is named twice. Pair its partners in one group.")
            if not isinstance(axis := axes[key], Choice):
                raise Refused(f"--pair: {key} has an interval. List its values, as in {key}=1,2")
            seen.add(key)
            lists[key] = axis.values
        if len({len(values) for values in lists.values()}) > 1:
            counts = ", ".join(f"{key} has {len(values)}" for key, values in lists.items())
            raise Refused(f"--pair: each key needs the same number of values, but {counts}.")
        combinations = dict.fromkeys(zip(*lists.values(), strict=True))
        pairs[tuple(group)] = tuple(dict(zip(group, each, strict=True)) for each in combinations)
    return pairs


def _interval(key: str, sweep: hydra.IntervalSweep, expected: Type) -> Interval:
    low, high = sweep.start, sweep.end
    assert low is not None and high is not None
    whole = isinstance(low, int) or (int in expected.members and float not in expected.members)
    if not -math.inf < low < high < math.inf:
        raise Refused(f"{key}: an interval goes from low to high, not from {low:g} to {high:g}.")
    if unknown := sweep.tags - {"log"}:
        raise Refused(f"{key}: '{min(unknown)}' is no tag. The only one is 'log'.")
    if "log" in sweep.tags and low <= 0:
        raise Refused(f"{key}: a log interval must start above 0, not at {low:g}.")
    if whole and (low := math.ceil(low)) >= (high := math.floor(high)):
        raise Refused(f"{key} takes whole numbers, and this interval holds fewer than two.")
    return Interval(low, high, log="log" in sweep.tags, whole=whole)
