"""One HTML page about some runs. It has no scripts and loads nothing."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from treadle.files import write_text
from treadle.store import rows
from treadle.store.folder import RunFolder
from treadle_tools.reports import charts, markup, phases, sources
from treadle_tools.reports.curves import Curve, read_curves
from treadle_tools.reports.differences import differing_keys, telling_settings
from treadle_tools.reports.summary import Summary
from treadle_tools.reports.tables import setting_text

_FIRST_CURVES = ("val/loss", "train/loss", "val/bits_per_byte", "train/grad_norm", "train/lr")
_MOST_SAMPLES = 12
_SETTINGS_IN_LEGEND = 2
_CONTROLS = """<div class="controls"><span>x-axis
<label><input type="radio" name="x" id="by-step" checked>step</label>
<label><input type="radio" name="x" id="by-tokens">tokens</label>
<label><input type="radio" name="x" id="by-time">time</label></span>
<label><input type="checkbox" id="log">log scale</label>
<label><input type="checkbox" id="smooth">smooth</label></div>"""


def write_page(
    file: Path, title: str, runs: Sequence[Summary], opening: Iterable[str] | None = None
) -> None:
    """`opening` is HTML that takes the place of the table of runs."""
    detail = 200 if len(runs) <= 4 else 100 if len(runs) <= 20 else 50  # Keeps the page mailable.
    curves = [read_curves(run, detail) for run in runs]
    keys = differing_keys(runs)
    body = [f"<h1>{escape(title)}</h1>"]
    body += [_overview(runs, curves)] if opening is None else opening
    body += _curves(runs, curves, telling_settings(runs, keys))
    body += sources.table(runs, curves)
    body += phases.table(runs)
    body += _samples(runs)
    body += _settings(runs, keys)
    style = ""
    for n in range(len(runs)):
        style += f"body:has(#r{n}:not(:checked)) svg .r{n} {{ display: none; }}\n"
    write_html(file, title, body, style)


def write_html(file: Path, title: str, body: Iterable[str], more_style: str = "") -> None:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8") + more_style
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


def _overview(runs: Sequence[Summary], curves: Sequence[Mapping[str, Curve]]) -> str:
    cells = []
    for index, run in enumerate(runs):
        throughput = curves[index].get("perf/tokens_per_s")
        rate = f"{throughput.typical():,.0f}" if throughput else None
        step = f"{run.step:,} of {run.steps:,}" if run.steps else None
        name = markup.run_name(index, run.path.name)
        cells.append([name, markup.state(run.state), step, run.best_loss, rate, run.message])
    return markup.table(["run", "state", "step", "best loss", "median tokens/s", ""], cells)


def _curves(
    runs: Sequence[Summary], curves: Sequence[Mapping[str, Curve]], settings: Sequence[list[str]]
) -> Iterator[str]:
    if not (found := {name for of_run in curves for name in of_run}):
        return
    found -= sources.uncharted(curves)
    marks = [phases.marks(n, run, curves[n]) for n, run in enumerate(runs)]
    names = [*(name for name in _FIRST_CURVES if name in found), *sorted(found - {*_FIRST_CURVES})]
    labels = [" ".join([run.path.name, *own[:4]]) for run, own in zip(runs, settings, strict=True)]
    yield f'<section><div class="bar">{_CONTROLS}{_legend(runs, settings)}</div>'
    for heading, is_speed in (("Curves", False), ("Throughput", True)):
        if chosen := [name for name in names if name.startswith("perf/") == is_speed]:
            yield f'<h2>{heading}</h2><div class="charts">'
            for name in chosen:
                having = {n: of_run[name] for n, of_run in enumerate(curves) if name in of_run}
                drawn = [
                    charts.Line(labels[n], markup.run_classes(n), curve.points(), curve.smoothed())
                    for n, curve in having.items()
                ]
                yield charts.lines(name, drawn, phases.distinct(marks[n] for n in having))
            yield "</div>"
    yield "</section>"


def _legend(runs: Sequence[Summary], settings: Sequence[list[str]]) -> str:
    entries = []
    for index, run in enumerate(runs):
        box = f'<input type="checkbox" id="r{index}" class="{markup.run_classes(index)}" checked>'
        told = escape(" ".join(settings[index][:_SETTINGS_IN_LEGEND]))
        entries.append(f"<label>{box}{escape(run.path.name)} <small>{told}</small></label>")
    return f'<div class="legend">{"".join(entries)}</div>'


def _samples(runs: Sequence[Summary]) -> Iterator[str]:
    having = [(run, texts) for run in runs if (texts := _latest_texts(run))]
    if having:
        yield "<h2>Samples</h2>"
    for number, (run, texts) in enumerate(having):
        yield "<details open>" if number < 3 else "<details>"
        yield f"<summary>{escape(run.path.name)}</summary>"
        for text in reversed(texts):
            yield f"<p>{escape(str(text.get('name')))} at step {text['step']:,}</p>"
            yield f"<pre>\n{escape(str(text.get('text')))}</pre>"
        yield "</details>"


def _latest_texts(run: Summary) -> Sequence[dict[str, Any]]:
    with contextlib.suppress(OSError):
        return deque(rows.stream(RunFolder(run.path).texts_file), _MOST_SAMPLES)
    return ()


def _settings(runs: Sequence[Summary], keys: Sequence[str]) -> Iterator[str]:
    known = [run for run in runs if run.settings]
    if keys:
        yield "<h2>Settings that differ</h2>"
        grid = [["run", *keys]]
        for run in known:
            cells = (setting_text(run.settings[k]) if k in run.settings else "-" for k in keys)
            grid.append([run.path.name, *cells])
        header, *body = zip(*grid, strict=True) if len(keys) > len(known) else grid
        yield markup.table(header, body)
    shared = {k: v for run in known for k, v in run.settings.items() if k not in keys}
    if shared:
        yield f"<h2>{'Other settings' if keys else 'Settings'}</h2>"
        yield f"<details><summary>{len(shared)} settings, with defaults</summary>"
        yield markup.table(["key", "value"], ([k, setting_text(v)] for k, v in shared.items()))
        yield "</details>"
