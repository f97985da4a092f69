"""Files with one JSON row a line, each with a `step`, that a resume can rewind."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.console import log
from treadle.files import Guard, write_text


def parse(line: bytes) -> dict[str, Any] | None:
    """The row on a line, or None if it is damaged, or torn off before its line end."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    is_row = isinstance(row, dict) and isinstance(row.get("step"), int)
    return row if is_row and line.endswith(b"\n") else None


def stream(path: Path, name: str | None = None) -> Iterator[dict[str, Any]]:
    """The whole rows, one at a time. With `name`, only those that hold it; others aren't parsed."""
    if not path.exists():
        return
    name = "step" if name is None else name
    quoted = json.dumps(name).encode()
    with path.open("rb") as file:
        for line in file:
            if quoted in line and (row := parse(line)) and name in row:
                yield row


def read(path: Path) -> list[dict[str, Any]]:
    return list(stream(path))


def append(path: Path, row: dict[str, Any], guard: Guard | None = None) -> None:
    with path.open("a", encoding="utf-8") as file:
        # After opening: if this process now freezes, its row goes to a file that `rewind` replaced.
        if guard:
            guard()
        file.write(json.dumps(row) + "\n")


def rewind(path: Path, step: int, guard: Guard | None = None) -> None:
    """Drop the rows after `step`, and with a warning, damaged ones."""
    damaged: list[int] = []

    def kept_lines() -> Iterator[str]:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if row := parse(line):
                    if row["step"] <= step:
                        yield json.dumps(row) + "\n"
                elif line.strip():
                    damaged.append(number)

    if path.exists():
        write_text(path, kept_lines(), guard)
    if damaged:
        log.warning(
            f"{path}: dropped {len(damaged):,} damaged row(s), the first at line {damaged[0]:,}. "
            "The run's record lacks them from now on; training isn't affected."
        )


def sync(path: Path) -> None:
    if path.exists():
        with path.open("a") as file:
            os.fsync(file.fileno())
