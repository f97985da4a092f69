"""What became of each trial, as read from its run folder, and the ranking."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from treadle.store.folder import RunFolder
from treadle_tools.reports.scanning import last_step
from treadle_tools.reports.tables import short_number
from treadle_tools.sweeps.options import Options
from treadle_tools.sweeps.pruning import PRUNED

State = Literal["done", "pruned", "running", "stopped", "waiting", "diverged", "failed"]

_ORDER = ("done", "pruned", "running", "stopped", "waiting", "diverged", "failed")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class TrialResult:
    """What became of one trial of a sweep."""

    settings: dict[str, str]
    """For each swept key, its value as it would be typed."""
    folder: RunFolder | None
    """None if the point's settings were refused."""
    state: State
    value: float | None = None
    """The last measurement of the sweep's metric."""
    step: int = 0
    steps: int = 0
    message: str = ""
    parameters: int | None = None
    flops: float | None = None
    """Of the steps that it has trained, or before it starts, of those that it will."""

    @property
    def label(self) -> str:
        return " ".join(f"{key}={text}" for key, text in self.settings.items())

    def to_dict(self) -> dict[str, Any]:
        return {
            "settings": self.settings,
            "state": self.state,
            "value": self.value,
            "step": self.step,
            "run": self.folder and str(self.folder.path),
            "message": self.message,
            "parameters": self.parameters,
            "flops": self.flops,
        }


def read_result(
    point: dict[str, str], folder: RunFolder, metric: str, stages: Sequence[str]
) -> TrialResult:
    status, ends = folder.status(), _first_and_last(folder, metric)
    state: State = "waiting"
    message = status.get("message", "")
    if folder.has_done(stages):
        state = "pruned" if message.startswith(PRUNED) else "done"
        if blown_up := _blown_up(folder):
            state, message = "diverged", blown_up
        elif not ends:
            state, message = "failed", f"It recorded no {metric}."
    elif (recorded := folder.state()) == "failed":
        state = "diverged" if status.get("diverged") else "failed"
    elif recorded == "running" or recorded == "stopped":
        state = recorded
    value = ends[1] if ends and state not in ("diverged", "failed") else None
    step = max(status.get("step", 0), last_step(folder.metrics_file))
    return TrialResult(point, folder, state, value, step, status.get("steps", 0), message)


def _first_and_last(folder: RunFolder, metric: str) -> tuple[float, float] | None:
    ends = None
    for row in folder.iter_metrics(metric):
        ends = (ends[0] if ends else row[metric], row[metric])
    return ends


def _blown_up(folder: RunFolder) -> str:
    """Clipping and Adam can keep a hopeless run's loss finite."""
    for name in ("val/loss", "train/loss"):
        if ends := _first_and_last(folder, name):
            first, last = ends
            return f"{name} rose from {first:.4g} to {last:.4g}." if last > 2 * first > 0 else ""
    return ""


def ranked(results: Iterable[TrialResult], options: Options) -> list[TrialResult]:
    """Finished trials best first, then pruned ones by how far they came, then the rest."""

    def place(result: TrialResult) -> tuple[int, float, float]:
        progress = result.step / result.steps if result.state == "pruned" else 0
        return _ORDER.index(result.state), -progress, options.badness(result.value or 0)

    return sorted(results, key=place)


def table(results: Sequence[TrialResult], metric: str) -> list[list[Any]]:
    """For people: a header, and a row for each of the ranked results."""
    keys = results[0].settings
    rows: list[list[Any]] = [["rank", metric, *keys, "parameters", "FLOPs", "state", "step", "run"]]
    for rank, r in enumerate(results, 1):
        sizes = [r.parameters and short_number(r.parameters), r.flops and f"{r.flops:.2e}"]
        name = r.folder and r.folder.path.name
        rows.append([*_ranking(rank, r), *sizes, r.state, r.step, name])
    return rows


def to_csv(results: Sequence[TrialResult], metric: str) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    facts = ["state", "step", "run", "message", "parameters", "flops"]
    writer.writerow(map(_inert, ["rank", metric, *results[0].settings, *facts]))
    for rank, result in enumerate(results, 1):
        known = result.to_dict()
        writer.writerow(map(_inert, [*_ranking(rank, result), *(known[name] for name in facts)]))
    return text.getvalue()


def _ranking(rank: int, result: TrialResult) -> list[Any]:
    return [rank if result.state == "done" else None, result.value, *result.settings.values()]


def _inert(cell: Any) -> Any:
    """A spreadsheet would take text that starts like a formula for one."""
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\r", " ")
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell
