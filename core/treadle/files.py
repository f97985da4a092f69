"""Writes that a crash can't leave half done."""

import json
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from treadle.errors import Refused

Guard = Callable[[], None]
"""Raises if this process may no longer write."""


def write_text(
    path: Path, text: str | Iterable[str], guard: Guard | None = None, *, sync: bool = True
) -> None:
    """Replace a regular file, or the one that a link leads to, with `text` or its pieces.

    Without `sync` it is faster, but a power cut may leave the file empty.
    """
    if os.path.lexists(path) and not path.is_file():
        raise Refused(f"{path} exists and is not a regular file. Move it, or write elsewhere.")
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with temporary.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        if guard:
            guard()
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, indent: int = 1, sync: bool = True) -> None:
    """Replace a file in one step, so that a reader finds either the old value or the new."""
    write_text(path, json.dumps(value, indent=indent) + "\n", sync=sync)


def sync_folder(folder: Path) -> None:
    """Make the creation and renaming of a folder's entries survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # Some network file systems can't sync a folder.
    finally:
        os.close(descriptor)
