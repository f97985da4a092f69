"""Files with one JSON row a line, each with a `step`, that a resume can rewind."""

import json
import os
from pathlib import Path
from typing import Any

from treadle.store.files import Guard, write_text


def read(path: Path) -> list[dict[str, Any]]:
    """The whole rows. One that a crash tore is left out."""
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows


def append(path: Path, row: dict[str, Any], guard: Guard | None = None) -> None:
    with path.open("a", encoding="utf-8") as file:
        # After opening: if this process now freezes, its row goes to a file that `rewind` replaced.
        if guard:
            guard()
        file.write(json.dumps(row) + "\n")


def rewind(path: Path, step: int, guard: Guard | None = None) -> None:
    """Drop the rows after `step`, and torn ones."""
    if path.exists():
        kept = (json.dumps(row) + "\n" for row in read(path) if row["step"] <= step)
        write_text(path, "".join(kept), guard)


def sync(path: Path) -> None:
    if path.exists():
        with path.open("a") as file:
            os.fsync(file.fileno())
