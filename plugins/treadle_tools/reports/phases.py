"""A run's phases in a report: a mark on the charts where each begins, and a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from treadle_tools.reports import markup
from treadle_tools.reports.charts import Mark
from treadle_tools.reports.curves import Curve, Place
from treadle_tools.reports.summary import Summary


def marks(index: int, run: Summary, curves: Mapping[str, Curve]) -> list[Mark]:
    """At the end of the step before each phase that the page's `index`th run has reached."""
    if not run.phases:
        return []
    places = sorted({point.place for curve in curves.values() for point in curve.points()})
    found = []
    for before, phase in pairwise(run.phases):
        step = phase.first_step - 1
        if (seconds := _seconds_at(step, places)) is not None:
            label = phase.name or f"end of {before.name}"
            place = Place(step, phase.tokens_before, seconds)
            found.append(Mark(label, markup.run_classes(index), place))
    return found


def _seconds_at(step: int, places: Sequence[Place]) -> float | None:
    """Between the places on either side, or None if the run hasn't passed `step`."""
    for before, after in pairwise(places):
        if before.step <= step < after.step:
            share = (step - before.step) / (after.step - before.step)
            return before.seconds + share * (after.seconds - before.seconds)
    return None


def distinct(of_runs: Iterable[Sequence[Mark]]) -> list[Mark]:
    """A mark that several runs share, as a sweep's do, is labelled only once."""
    seen, found = set(), []
    for own in of_runs:
        for mark in own:
            key = (mark.label, mark.place.step, mark.place.tokens)
            found.append(replace(mark, label="") if key in seen else mark)
            seen.add(key)
    return found


def table(runs: Sequence[Summary]) -> Iterator[str]:
    rows = [
        [
            markup.run_name(index, run.path.name),
            phase.name or None,
            *(f"{n:,}" for n in (phase.first_step, phase.tokens_before)),
            *(f"{n:,}" for n in (phase.global_batch, phase.seq_len)),
        ]
        for index, run in enumerate(runs)
        for phase in run.phases
    ]
    if rows:
        header = ["run", "phase", "first step", "tokens before", "batch", "sequence length"]
        yield f'<h2>Phases</h2><div class="tall">{markup.table(header, rows)}</div>'
