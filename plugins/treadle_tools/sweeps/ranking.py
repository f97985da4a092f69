"""What opens a sweep's report: the ranking, and the metric against each setting."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from treadle.store.folder import RunFolder
from treadle_tools.reports import charts, markup
from treadle_tools.reports.tables import cell_text
from treadle_tools.sweeps.results import TrialResult, table


def section(
    ranked: Sequence[TrialResult],
    metric: str,
    best: str | None,
    logarithmic: Collection[str],
    runs: Sequence[Path],
) -> Iterator[str]:
    """`best` is the best trial's command, and `runs` are the page's, whose colours it uses."""
    index = {RunFolder(path): number for number, path in enumerate(runs)}
    if best:
        yield f"<p>The best trial:</p><pre>{escape(best)}</pre>"
    header, *rows = table(ranked, metric)
    for trial, row in zip(ranked, rows, strict=True):
        row[header.index("state")] = markup.state(trial.state)
        if trial.folder in index:
            row[-1] = markup.run_name(index[trial.folder], row[-1])
    yield markup.table(header, rows)

    scored = {index[t.folder]: t for t in ranked if t.folder in index and t.value is not None}
    if not scored:
        return
    yield f"<h2>{escape(metric)} against each setting</h2>"
    if any(trial.state != "done" for trial in scored.values()):
        yield "<p>Hollow points were ended early, so their values aren't final.</p>"
    yield '<div class="charts">'
    for key in ranked[0].settings:
        texts = [trial.settings[key] for trial in scored.values()]
        yield _chart(key, texts, scored, metric, key in logarithmic)
    for name, sizes in (
        ("parameters", [trial.parameters for trial in scored.values()]),
        ("FLOPs", [trial.flops for trial in scored.values()]),
    ):
        if None not in sizes and len(set(sizes)) > 1:
            yield _chart(name, [f"{size:.4g}" for size in sizes], scored, metric, True)
    yield "</div>"


def _chart(
    name: str, texts: Sequence[str], scored: Mapping[int, TrialResult], metric: str, is_log: bool
) -> str:
    xs, names = _positions(texts)
    dots = []
    for x, (index, trial) in zip(xs, scored.items(), strict=True):
        assert trial.value is not None
        classes = markup.run_classes(index) + ("" if trial.state == "done" else " pruned")
        label = f"{trial.label}: {metric} {cell_text(trial.value)}"
        dots.append(charts.Dot(label, classes, x, trial.value))
    return charts.scatter(name, dots, is_log or 0 < 10 * min(xs) <= max(xs), names)


def _positions(texts: Sequence[str]) -> tuple[Sequence[float], Sequence[str]]:
    """Numbers as they are, and anything else as indices into the names that come with them."""
    try:
        if all(map(math.isfinite, numbers := [float(text) for text in texts])):
            return numbers, ()
    except ValueError:
        pass
    names = sorted(set(texts))
    return [names.index(text) for text in texts], names
