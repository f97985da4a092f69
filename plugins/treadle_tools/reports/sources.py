"""The validation of a blend with too many sources to chart each: a few charts, and a table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from treadle_tools.reports import markup
from treadle_tools.reports.curves import Curve
from treadle_tools.reports.summary import Summary

_LOSS = "val/loss/"
_MOST_CHARTED = 8
_STILL_CHARTED = 4


def uncharted(curves: Sequence[Mapping[str, Curve]]) -> set[str]:
    """Of many sources' metrics, all but the losses that ended furthest above their lowest."""
    if not (sources := _many_sources(curves)):
        return set()
    known, kept = set(sources), {_LOSS + source for source in sources[:_STILL_CHARTED]}
    names = {name for of_run in curves for name in of_run if name.startswith("val/")}
    return {name for name in names if "/".join(name.split("/")[2:]) in known} - kept


def table(runs: Sequence[Summary], curves: Sequence[Mapping[str, Curve]]) -> Iterator[str]:
    if not (sources := _many_sources(curves)):
        return
    columns = [("first loss", _LOSS, 0), ("last loss", _LOSS, -1)]
    columns.append(("last bits per byte", "val/bits_per_byte/", -1))
    header = ["source", *(title for title, _, _ in columns)]
    if len(runs) > 1:
        columns = columns[1:2]
        header = ["source", *(markup.run_name(n, run.path.name) for n, run in enumerate(runs))]
    rows = []
    for source in sources:
        chosen = [(own.get(prefix + source), at) for own in curves for _, prefix, at in columns]
        rows.append([source, *(curve and curve.points()[at].value for curve, at in chosen)])
    yield f"<h2>{'Last validation loss' if len(runs) > 1 else 'Validation'} by source</h2>"
    yield (
        f"<p>Of the {len(sources):,} sources, the first ended furthest above their lowest loss, "
        f"or else highest. The first {_STILL_CHARTED} have charts.</p>"
    )
    yield f'<div class="tall">{markup.table(header, rows)}</div>'


def _many_sources(curves: Sequence[Mapping[str, Curve]]) -> list[str]:
    """Those that most need a look first. Empty if there are few enough to chart."""
    concern: dict[str, tuple[float, float]] = {}
    for of_run in curves:
        for name, curve in of_run.items():
            if name.startswith(_LOSS):
                values = [point.value for point in curve.points()]
                own, source = (values[-1] - min(values), values[-1]), name.removeprefix(_LOSS)
                concern[source] = max(own, concern.get(source, own))
    if len(concern) <= _MOST_CHARTED:
        return []
    return sorted(concern, key=concern.__getitem__, reverse=True)
