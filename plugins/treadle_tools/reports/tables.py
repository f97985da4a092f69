"""Plain tables for a terminal or a pipe: aligned, never wrapped and never cut."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len


def print_table(rows: Sequence[Sequence[Any]], indent: str = "") -> None:
    cells = [[printable(cell_text(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        print(indent + "  ".join(padded).rstrip())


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
