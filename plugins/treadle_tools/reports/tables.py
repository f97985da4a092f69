"""Plain tables for a terminal or a pipe: aligned, and never cut."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len, chop_cells

_GAP = "  "


def print_table(rows: Sequence[Sequence[Any]], indent: str = "") -> None:
    for line in _aligned(rows):
        print(indent + line.rstrip())


def print_fitted(rows: Sequence[Sequence[Any]], words: Sequence[Sequence[str]]) -> None:
    """A table with a last column of `words`, which wrap to fit the terminal. The header is first.

    If the column would be too narrow for a word, each row's words go below it instead.
    """
    starts = _aligned(rows)
    words = [[printable(word) for word in own] for own in words]
    width = sys.maxsize
    if sys.stdout.isatty() or os.environ.get("COLUMNS"):
        width = max(20, shutil.get_terminal_size().columns)
    column = cell_len(starts[0] + _GAP)
    is_beside = all(column + cell_len(word) <= width for own in words for word in own)
    for index, (start, own) in enumerate(zip(starts, words, strict=True)):
        if is_beside:
            first, *more = _wrapped(own, width - column)
            lines = [start + _GAP + first, *(" " * column + line for line in more)]
        else:
            lines = chop_cells(start.rstrip(), width)
            if own and index > 0:
                lines += [_GAP + line for line in _wrapped(own, width - len(_GAP))]
        print(*(line.rstrip() for line in lines), sep="\n")


def _aligned(rows: Sequence[Sequence[Any]]) -> list[str]:
    cells = [[printable(cell_text(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return [
        _GAP.join(c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        for row in cells
    ]


def _wrapped(words: Sequence[str], width: int) -> list[str]:
    """At least one line. Unlike `textwrap`, this knows that some characters take two columns."""
    lines: list[str] = []
    for word in words:
        if lines and cell_len(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines += chop_cells(word, width)
    return lines or [""]


def short_number(value: float) -> str:
    """Such as 0.003, 2500, 12.5k or 1.2B."""
    if 1e4 <= abs(value) < 1e15:
        for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
            if abs(value) >= unit:
                return f"{value / unit:.4g}{suffix}"
    return f"{value:.5g}"


def cell_text(value: Any) -> str:
    """A measurement, or text."""
    if isinstance(value, float):
        return f"{value:.4f}" if 0.01 <= abs(value) < 1e4 else f"{value:.4g}"
    return "-" if value is None else str(value)


def setting_text(value: Any) -> str:
    """A setting's value, about as an override would give it."""
    if isinstance(value, str):
        return value.removeprefix("treadle:")
    if isinstance(value, list):
        return f"[{','.join(map(setting_text, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shown_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
