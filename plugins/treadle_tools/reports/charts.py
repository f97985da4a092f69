"""Line and scatter charts as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _HEIGHT = 520, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 24, 12, 42
_MOST_POINTS = 400


@dataclass(frozen=True)
class Series:
    label: str
    style: str
    """CSS classes."""
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    log: bool

    @classmethod
    def over(cls, values: Sequence[float], log: bool, margin: float) -> _Scale:
        low, high = (math.log10(v) if log else v for v in (min(values), max(values)))
        flat = high - low <= 1e-9 * abs(high)
        room = (abs(high) * 0.05 or 1) if flat else (high - low) * margin
        return cls(low - room, high + room, log)

    def share(self, value: float) -> float:
        return ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        low, high = (10**self.low, 10**self.high) if self.log else (self.low, self.high)
        if self.log and self.high - self.low >= 0.8:
            decades = range(math.floor(self.low), math.ceil(self.high) + 1)
            factors = (1, 2, 5) if self.high - self.low < 2.4 else (1,)
            found = [f * 10.0**d for d in decades for f in factors if low <= f * 10.0**d <= high]
            return found[:: len(found) // 8 + 1]
        unit = 10 ** math.floor(math.log10((high - low) / 6))
        step = next(f * unit for f in (1, 2, 5, 10) if (high - low) / (f * unit) <= 6)
        return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def lines(title: str, series: Sequence[Series]) -> str:
    """Curves against the step."""
    thinned = [Series(s.label, s.style, _thin(s.points)) for s in series]
    return _chart(title, "step", thinned, joined=True)


def scatter(
    title: str, x_name: str, series: Sequence[Series], log_x: bool, names: Sequence[str] = ()
) -> str:
    """With `names`, each x is an index into them."""
    return _chart(title, x_name, series, joined=False, log_x=log_x, names=names)


def _chart(
    title: str,
    x_name: str,
    series: Sequence[Series],
    joined: bool,
    log_x: bool = False,
    names: Sequence[str] = (),
) -> str:
    xs, ys = zip(*(point for one in series for point in one.points), strict=True)
    # One run that blows up would otherwise flatten the others.
    log_y = min(ys) > 0 and max(ys) > 20 * sorted(ys)[len(ys) // 2]
    across = _Scale.over(xs, log_x and min(xs) > 0, 0 if joined else 0.07)
    across = _Scale(-0.5, len(names) - 0.5, False) if names else across
    up = _Scale.over(ys, log_y, 0.06)
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def x_of(value: float) -> str:
        return f"{_LEFT + across.share(value) * (right - _LEFT):.1f}"

    def y_of(value: float) -> str:
        return f"{bottom - up.share(value) * (bottom - _TOP):.1f}"

    parts = []
    for tick in up.ticks():
        y = y_of(tick)
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{right}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 7}" y="{y}">{_short(tick)}</text>')
    few = sorted(set(xs)) if not joined and len(set(xs)) <= 5 else None
    ticks = [t for t in few or across.ticks() if not joined or t == int(t)]
    for tick, text in enumerate(names) if names else ((t, _short(t)) for t in ticks):
        room = max(4, 64 // max(len(names), 1))
        text = text if len(text) <= room else f"…{text[1 - room :]}"
        parts.append(f'<path class="grid" d="M{x_of(tick)} {_TOP}V{bottom}"/>')
        parts.append(f'<text x="{x_of(tick)}" y="{bottom + 17}">{escape(text)}</text>')
    parts.append(f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 5}">{escape(x_name)}</text>')
    for one in reversed(series):  # The first is drawn last, on top.
        tip = f"<title>{escape(one.label)}</title>"
        if joined and len(one.points) > 1:
            path = " ".join(f"{x_of(x)},{y_of(y)}" for x, y in one.points)
            parts.append(f'<polyline class="{one.style}" points="{path}">{tip}</polyline>')
            continue
        for point in one.points:
            place = f'cx="{x_of(point[0])}" cy="{y_of(point[1])}" r="4.5"'
            parts.append(f'<circle class="{one.style}" {place}>{tip}</circle>')
    caption = escape(title) + " <small>log scale</small>" * log_y
    return (
        f'<figure><figcaption>{caption}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )


def _thin(points: Sequence[tuple[float, float]]) -> Sequence[tuple[float, float]]:
    """The lowest and highest of each stretch, so that a spike survives."""
    if len(points) <= _MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    kept = {pick(stretch, key=lambda p: p[1]) for stretch in stretches for pick in (min, max)}
    return sorted(kept | {points[0], points[-1]})


def _short(value: float) -> str:
    for limit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if 1e4 <= abs(value) < 1e12 and abs(value) >= limit:
            return f"{value / limit:.4g}{suffix}"
    return f"{value:.5g}"
