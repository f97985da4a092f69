"""Line, scatter and bar charts as inline SVG.

The page has no scripts, so a line chart is drawn once for each x-axis and scale. The style sheet
shows the one that is chosen.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape

from treadle_tools.reports.axes import Axis
from treadle_tools.reports.curves import Place, Point
from treadle_tools.reports.tables import short_number

_WIDTH, _HEIGHT = 520, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, _WIDTH - 24, 12, _HEIGHT - 42
_BAR_LEFT, _BAR_PITCH = 140, 19


@dataclass(frozen=True)
class Line:
    label: str
    classes: str
    points: Sequence[Point]
    smoothed: Sequence[Point] = ()


@dataclass(frozen=True)
class Mark:
    """A moment in a run, such as the start of a phase."""

    label: str
    classes: str
    place: Place


@dataclass(frozen=True)
class Dot:
    label: str
    classes: str
    x: float
    y: float


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    """The value, as it is shown."""


@dataclass(frozen=True)
class _Frame:
    across: Axis
    up: Axis

    def x(self, value: float) -> str:
        return f"{_LEFT + self.across.share(value) * (_RIGHT - _LEFT):.1f}"

    def y(self, value: float) -> str:
        return f"{_BOTTOM - self.up.share(value) * (_BOTTOM - _TOP):.1f}"

    def grid(self, x_name: str, x_ticks: Iterable[tuple[float, str]]) -> str:
        parts = []
        for tick in self.up.ticks():
            y = self.y(tick)
            parts.append(f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>')
            parts.append(f'<text class="y" x="{_LEFT - 7}" y="{y}">{short_number(tick)}</text>')
        for tick, text in x_ticks:
            x = self.x(tick)
            parts.append(f'<path class="grid" d="M{x} {_TOP}V{_BOTTOM}"/>')
            parts.append(f'<text x="{x}" y="{_BOTTOM + 17}">{escape(text)}</text>')
        parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 5}">{escape(x_name)}</text>')
        if self.up.log:
            parts.append(f'<text class="y" x="{_LEFT - 7}" y="{_HEIGHT - 9}">log scale</text>')
        return "".join(parts)

    def dot(self, dot: Dot) -> str:
        place = f'cx="{self.x(dot.x)}" cy="{self.y(dot.y)}" r="4.5"'
        return f'<circle class="{dot.classes}" {place}><title>{escape(dot.label)}</title></circle>'

    def mark(self, label: str, classes: str, at: float) -> str:
        if not 0 <= self.across.share(at) <= 1:
            return ""
        x, short = self.x(at), label if len(label) <= 24 else f"{label[:23]}…"
        return (
            f'<g class="mark {classes}"><title>{escape(label)}</title>'
            f'<path d="M{x} {_TOP}V{_BOTTOM}"/>'
            f'<text transform="translate({x} {_TOP}) rotate(90)" y="-4">{escape(short)}</text></g>'
        )

    def line(self, label: str, classes: str, points: Sequence[tuple[float, float]]) -> str:
        shown = [(x, y) for x, y in points if y > 0 or not self.up.log]
        if len(shown) < 2:
            return "".join(self.dot(Dot(label, classes, x, y)) for x, y in shown)
        path = " ".join(f"{self.x(x)},{self.y(y)}" for x, y in shown)
        tip = f"<title>{escape(label)}</title>"
        return f'<polyline class="{classes}" points="{path}">{tip}</polyline>'


def lines(title: str, drawn: Sequence[Line], marks: Sequence[Mark] = ()) -> str:
    values = [point.value for line in drawn for point in line.points]
    if _blows_up(values):
        scales = {"": True}
    elif min(values) >= 0 and max(values) > 0:
        scales = {"linear": False, "log": True}
    else:
        scales = {"": False}
    unit, seconds = _time_unit(max(line.points[-1].place.seconds for line in drawn))
    x_axes: dict[str, tuple[str, Callable[[Place], float]]] = {
        "step": ("step", lambda place: place.step),
        "tokens": ("tokens", lambda place: place.tokens),
        "time": (f"{unit} of training", lambda place: place.seconds / seconds),
    }
    views = []
    for view, (x_name, x_of) in x_axes.items():
        across = Axis.over([x_of(p.place) for line in drawn for p in line.points], False, 0)
        ticks = [(t, short_number(t)) for t in across.ticks() if view == "time" or t == int(t)]
        views.append(f'<div class="by-{view}">')
        for scale, is_log in scales.items():
            up = Axis.over([value for value in values if value > 0 or not is_log], is_log, 0.06)
            frame = _Frame(across, up)
            marked = "".join(frame.mark(m.label, m.classes, x_of(m.place)) for m in marks)
            body = frame.grid(x_name, ticks) + marked + _paths(frame, drawn, x_of)
            views.append(_svg(title, scale, body))
        views.append("</div>")
    return _figure(title, "".join(views))


def _paths(frame: _Frame, drawn: Sequence[Line], x_of: Callable[[Place], float]) -> str:
    parts = []
    for line in reversed(drawn):  # The first is drawn last, on top.
        kinds = {"raw": line.points, "smooth": line.smoothed} if line.smoothed else {}
        for kind, points in (kinds or {"short": line.points}).items():
            pairs = [(x_of(point.place), point.value) for point in points]
            parts.append(frame.line(line.label, f"{line.classes} {kind}", pairs))
    return "".join(parts)


def scatter(title: str, dots: Sequence[Dot], log_x: bool, names: Sequence[str] = ()) -> str:
    """`title` names the x-axis. With `names`, each x is an index into them."""
    xs, ys = [dot.x for dot in dots], [dot.y for dot in dots]
    if names:
        across, room = Axis(-0.5, len(names) - 0.5), max(4, 64 // len(names))
        texts = [name if len(name) <= room else f"…{name[1 - room :]}" for name in names]
        ticks: list[tuple[float, str]] = list(enumerate(texts))
    else:
        across = Axis.over(xs, log_x and min(xs) > 0, 0.07)
        few = sorted(set(xs)) if len(set(xs)) <= 5 else None
        ticks = [(tick, short_number(tick)) for tick in few or across.ticks()]
    frame = _Frame(across, Axis.over(ys, _blows_up(ys), 0.06))
    body = frame.grid(title, ticks) + "".join(map(frame.dot, reversed(dots)))
    return _figure(title, _svg(title, "", body))


def bars(title: str, drawn: Sequence[Bar]) -> str:
    """One below the other. No value is negative, and one at least is positive."""
    longest, parts = max(bar.value for bar in drawn), []
    for row, bar in enumerate(drawn):
        top, width = 6 + row * _BAR_PITCH, bar.value / longest * (_WIDTH - _BAR_LEFT - 60)
        label = bar.label if len(bar.label) <= 20 else f"…{bar.label[-19:]}"
        parts.append(
            f"<g><title>{escape(bar.label)}</title>"
            f'<text class="y" x="{_BAR_LEFT - 7}" y="{top + 8}">{escape(label)}</text>'
            f'<rect class="c0" x="{_BAR_LEFT}" y="{top}" width="{width:.1f}" height="14"/>'
            f'<text class="value" x="{_BAR_LEFT + width + 6:.1f}" y="{top + 8}">'
            f"{escape(bar.text)}</text></g>"
        )
    return _figure(title, _svg(title, "", "".join(parts), 8 + len(drawn) * _BAR_PITCH))


def _blows_up(values: Sequence[float]) -> bool:
    """Whether the highest values would flatten the others on a linear scale."""
    return min(values) > 0 and max(values) > 20 * statistics.median_high(values)


def _time_unit(longest: float) -> tuple[str, int]:
    for unit, seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if longest >= 3 * seconds:
            return unit, seconds
    return "seconds", 1


def _svg(title: str, classes: str, body: str, height: int = _HEIGHT) -> str:
    return (
        f'<svg class="{classes}" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'aria-label="{escape(title)}">{body}</svg>'
    )


def _figure(title: str, body: str) -> str:
    return f"<figure><figcaption>{escape(title)}</figcaption>{body}</figure>"
