"""What became of each trial, as read from its run folder, and the ranking."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from treadle.store.folder import RunFolder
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
        }


def read_result(
    point: dict[str, str], folder: RunFolder, metric: str, stages: Sequence[str]
) -> TrialResult:
    status, rows = folder.status(), folder.metrics()
    values = [row[metric] for row in rows if metric in row]
    state: State = "waiting"
    message = status.get("message", "")
    if folder.has_done(stages):
        state = "pruned" if message.startswith(PRUNED) else "done"
        if blown_up := _blown_up(rows):
            state, message = "diverged", blown_up
        elif not values:
            state, message = "failed", f"It recorded no {metric}."
    elif (recorded := folder.state()) == "failed":
        state = "diverged" if status.get("diverged") else "failed"
    elif recorded == "running" or recorded == "stopped":
        state = recorded
    value = values[-1] if values and state not in ("diverged", "failed") else None
    step = max(status.get("step", 0), rows[-1]["step"] if rows else 0)
    return TrialResult(point, folder, state, value, step, status.get("steps", 0), message)


def _blown_up(rows: Sequence[Mapping[str, Any]]) -> str:
    """Clipping and Adam can keep a hopeless run's loss finite."""
    for name in ("val/loss", "train/loss"):
        if losses := [row[name] for row in rows if name in row]:
            if losses[-1] > 2 * losses[0] > 0:
                return f"{name} rose from {losses[0]:.4g} to {losses[-1]:.4g}."
            break
    return ""


def ranked(results: Iterable[TrialResult], options: Options) -> list[TrialResult]:
    """Finished trials best first, then pruned ones by how far they came, then the rest."""

    def place(result: TrialResult) -> tuple[int, float, float]:
        progress = result.step / result.steps if result.state == "pruned" else 0
        return _ORDER.index(result.state), -progress, options.badness(result.value or 0)

    return sorted(results, key=place)


def table(results: Sequence[TrialResult], metric: str) -> list[list[Any]]:
    """A header, and a row for each of the ranked results."""
    rows: list[list[Any]] = [["rank", metric, *results[0].settings, "state", "step", "run"]]
    for rank, r in enumerate(results, 1):
        name = r.folder.path.name if r.folder else None
        rows.append([rank if r.state == "done" else None, r.value, *r.settings.values()])
        rows[-1] += [r.state, r.step, name]
    return rows


def to_csv(results: Sequence[TrialResult], metric: str) -> str:
    header, *rows = table(results, metric)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, [*header, "message"]))
    for row, result in zip(rows, results, strict=True):
        path = result.folder and str(result.folder.path)
        writer.writerow(map(_inert, [*row[:-1], path, result.message]))
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would take text that starts like a formula for one."""
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\r", " ")
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell
