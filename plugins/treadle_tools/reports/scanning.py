"""Single facts about a metrics.jsonl of any length, found without parsing all of it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json

from treadle.store import rows

_BLOCK = 2**19


def is_number(value: Any) -> bool:
    """Whether a row's value can be compared and drawn. NaN and the infinities can't."""
    return isinstance(value, int | float) and -1e100 < value < 1e100


def last_step(path: Path) -> int:
    """Of the last whole row, or 0."""
    if not path.exists():
        return 0
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - _BLOCK))
        for line in reversed(file.readlines()):
            if row := rows.parse(line):
                return int(row["step"])
    return 0


def holds(path: Path, name: str) -> bool:
    """Whether the metric is mentioned anywhere."""
    if not path.exists():
        return False
    quoted = json.dumps(name).encode()
    with path.open("rb") as file:
        return any(quoted in block for _, block in _blocks(file))


def lowest(path: Path, name: str, after_step: int) -> float | None:
    """The metric's lowest value in the whole rows after a step.

    A search of the text gives each block of lines a bound that none of its rows is below. Blocks
    are then parsed from the lowest bound up, until none can do better. One is usually enough.
    """
    if not path.exists():
        return None
    quoted = json.dumps(name).encode()
    number = re.compile(re.escape(quoted) + rb" *: *([-+.0-9eE]+)")
    best = math.inf
    with path.open("rb") as file:
        bounds = [(_least(number.findall(text)), start, len(text)) for start, text in _blocks(file)]
        for bound, start, size in sorted(bounds):
            if bound >= best:
                break
            file.seek(start)
            for row in map(rows.parse, file.read(size).splitlines(keepends=True)):
                if row and row["step"] > after_step and is_number(row.get(name)):
                    best = min(best, row[name])
    return None if best == math.inf else best


def _least(numbers: list[bytes]) -> float:
    try:
        # Several times as fast as `float` on each.
        return float(min(from_json(b"[%b]" % b",".join(numbers)), default=math.inf))
    except (ValueError, OverflowError):  # A damaged row, so the block has to be parsed.
        return -math.inf


def _blocks(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines, each with its offset."""
    start = 0
    while block := file.read(_BLOCK) + file.readline():
        yield start, block
        start += len(block)
