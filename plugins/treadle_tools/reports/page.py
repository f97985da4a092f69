"""One HTML page about some runs. It has no scripts and loads nothing."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from treadle.store.files import write_text
from treadle_tools.reports import charts
from treadle_tools.reports.charts import Series
from treadle_tools.reports.summary import Summary, differing_keys
from treadle_tools.reports.tables import cell_text, setting_text

_FIRST_CURVES = ("val/loss", "train/loss", "val/bits_per_byte", "train/grad_norm", "train/lr")
_COLOURS = 10
_MOST_SAMPLES = 12


@dataclass(frozen=True)
class Ranking:
    """What a sweep adds to the page."""

    metric: str
    rows: Sequence[Sequence[Any]]
    """Under a header: rank, the metric, each swept key, state, step and run."""
    best: str | None
    """The command that trains the best trial."""
    logarithmic: Collection[str]


def write_page(
    file: Path, title: str, runs: Sequence[Summary], ranking: Ranking | None = None
) -> None:
    keys = differing_keys(runs)
    body = [f"<h1>{escape(title)}</h1>"]
    body += _sweep(ranking, runs) if ranking else _overview(runs)
    body += _curves(runs, keys)
    body += _samples(runs)
    body += _settings(runs, keys)
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    for n in range(len(runs)):
        style += f"body:has(#r{n}:not(:checked)) svg .r{n} {{ display: none; }}\n"
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>{escape(title)}</title>\n<style>\n{style}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )
    write_text(file, page.encode(errors="replace").decode())


class _Markup(str):
    """A table cell that is HTML already. All others are escaped."""


def _table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    def row(tag: str, cells: Sequence[Any]) -> str:
        texts = (c if isinstance(c, _Markup) else escape(cell_text(c)) for c in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return f'<div class="wide"><table>{row("th", header)}\n{body}</table></div>'


def _style(index: int) -> str:
    return f"r{index} c{index}" if index < _COLOURS else f"r{index} rest"


def _switch(index: int, name: str) -> _Markup:
    box = f'<input type="checkbox" id="r{index}" class="{_style(index)}" checked>'
    return _Markup(f"<label>{box}{escape(name)}</label>")


def _state(state: str) -> str:
    is_bad = state in ("failed", "diverged", "damaged")
    return _Markup(f'<span class="{state}">{state}</span>') if is_bad else state


def _overview(runs: Sequence[Summary]) -> Iterator[str]:
    rows = []
    for index, run in enumerate(runs):
        rates = sorted(value for _, value in run.curves.get("perf/tokens_per_s", ()))
        rate = f"{rates[len(rates) // 2]:,.0f}" if rates else None
        step = f"{run.step:,} of {run.steps:,}" if run.steps else None
        name = _switch(index, run.path.name)
        rows.append([name, _state(run.state), step, run.best_loss, rate, run.message])
    yield "<p>Untick a run to hide its curves.</p>" * (len(runs) > 1)
    yield _table(["run", "state", "step", "best loss", "median tokens/s", ""], rows)


def _sweep(ranking: Ranking, runs: Sequence[Summary]) -> Iterator[str]:
    header, *rows = ranking.rows
    index = {run.path.name: n for n, run in enumerate(runs)}
    if ranking.best:
        yield f"<p>The best trial:</p><pre>{escape(ranking.best)}</pre>"
    yield _table(
        header,
        (
            [*start, _state(state), step, _switch(index[run], run) if run in index else run]
            for *start, state, step, run in rows
        ),
    )
    if not (scored := [row for row in rows if row[1] is not None and row[-1] in index]):
        return
    yield f"<h2>{escape(ranking.metric)} against each setting</h2>"
    if any(row[-3] != "done" for row in scored):
        yield "<p>Hollow points were ended early, so their values aren't final.</p>"
    yield '<div class="charts">'
    for column, key in enumerate(header[2:-3], 2):
        texts = [row[column] for row in scored]
        xs, names = _positions(texts)
        series = [
            Series(
                f"{row[-1]}: {key}={row[column]}, {ranking.metric} {cell_text(row[1])}",
                _style(index[row[-1]]) + " pruned" * (row[-3] != "done"),
                [(x, row[1])],
            )
            for x, row in zip(xs, scored, strict=True)
        ]
        is_log = key in ranking.logarithmic or 0 < 10 * min(xs) <= max(xs)
        yield charts.scatter(key, key, series, is_log, names)
    yield "</div>"


def _positions(texts: Sequence[str]) -> tuple[Sequence[float], Sequence[str]]:
    """Numbers as they are, and anything else as indices into the names that come with them."""
    try:
        if all(map(math.isfinite, numbers := [float(text) for text in texts])):
            return numbers, ()
    except ValueError:
        pass
    names = sorted(set(texts))
    return [names.index(text) for text in texts], names


def _curves(runs: Sequence[Summary], keys: Sequence[str]) -> Iterator[str]:
    found = {name for run in runs for name in run.curves} - {"train/tokens"}
    names = [*(name for name in _FIRST_CURVES if name in found), *sorted(found - {*_FIRST_CURVES})]
    labels = [
        " ".join(
            [
                r.path.name,
                *(f"{k}={setting_text(r.settings[k])}" for k in keys[:4] if k in r.settings),
            ]
        )
        for r in runs
    ]
    for heading, is_speed in (("Curves", False), ("Throughput", True)):
        if chosen := [name for name in names if name.startswith("perf/") == is_speed]:
            yield f'<h2>{heading}</h2><div class="charts">'
            for name in chosen:
                having = [(n, run) for n, run in enumerate(runs) if name in run.curves]
                series = [Series(labels[n], _style(n), run.curves[name]) for n, run in having]
                yield charts.lines(name, series)
            yield "</div>"


def _samples(runs: Sequence[Summary]) -> Iterator[str]:
    for number, run in enumerate(run for run in runs if run.texts):
        yield "<h2>Samples</h2>" * (number == 0)
        yield f"<details{' open' * (number < 3)}><summary>{escape(run.path.name)}</summary>"
        for text in reversed(run.texts[-_MOST_SAMPLES:]):
            yield f"<p>{escape(str(text.get('name')))} at step {text['step']:,}</p>"
            yield f"<pre>\n{escape(str(text.get('text')))}</pre>"
        yield "</details>"


def _settings(runs: Sequence[Summary], keys: Sequence[str]) -> Iterator[str]:
    known = [run for run in runs if run.settings]
    if keys:
        yield "<h2>Settings that differ</h2>"
        grid = [["run", *keys]]
        for run in known:
            cells = (setting_text(run.settings[k]) if k in run.settings else "-" for k in keys)
            grid.append([run.path.name, *cells])
        header, *rows = zip(*grid, strict=True) if len(keys) > len(known) else grid
        yield _table(header, rows)
    shared = {k: v for run in known for k, v in run.settings.items() if k not in keys}
    if shared:
        yield f"<h2>{'Other settings' if keys else 'Settings'}</h2>"
        yield f"<details><summary>{len(shared)} settings, with defaults</summary>"
        yield _table(["key", "value"], ([k, setting_text(v)] for k, v in shared.items()))
        yield "</details>"
