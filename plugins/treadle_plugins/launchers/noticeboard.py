"""Small files through which processes on different machines tell each other how they are."""

import contextlib
import json
import os
import threading
import time
from pathlib import Path
from typing import Any, Self


def read(path: Path) -> dict[str, Any]:
    """The notice, or nothing if it is absent or being written."""
    try:
        notice = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return notice if isinstance(notice, dict) else {}


def names_in(folder: Path) -> list[str]:
    """Listing a folder also makes an NFS client forget that a file in it was missing."""
    try:
        return [entry.name for entry in folder.iterdir()]
    except OSError:
        return []


class Notice:
    """This process's file. While it is open, it changes every second as a sign of life."""

    def __init__(self, path: Path, **content: Any) -> None:
        """Raises `FileExistsError` if the file is another's."""
        self._path, self._content = path, content
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._heart = threading.Thread(target=self._beat, name="notice", daemon=True)
        self._length = 0
        path.touch(exist_ok=False)

    def __enter__(self) -> Self:
        self.update()
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._heart.join()
        self.update(left=True)

    def update(self, **changes: Any) -> None:
        # In place, since NFS shows a closed file's content at once but may cache a rename.
        with self._lock, contextlib.suppress(OSError), self._path.open("r+b") as file:
            self._content |= changes | {"beat": time.time()}
            self._length = file.write(json.dumps(self._content).encode().ljust(self._length))

    def _beat(self) -> None:
        while not self._closing.wait(1):
            self.update()


class Watch:
    """Another process's notice."""

    def __init__(self, path: Path) -> None:
        self.notice: dict[str, Any] = {}
        self._path = path
        self._silence, self._looked = 0.0, time.monotonic()

    def look(self) -> dict[str, Any]:
        # Time in which this process was itself held up isn't the other's silence.
        now = time.monotonic()
        self._silence, self._looked = self._silence + min(now - self._looked, 2.0), now
        if (notice := read(self._path)) and notice != self.notice:
            self.notice, self._silence = notice, 0.0
        return self.notice

    def is_dead(self, leniency: float = 1.0) -> bool:
        """Whether it has been silent for as long as makes a run folder's writer count as dead."""
        return self._silence > leniency * float(os.environ.get("TREADLE_LEASE_SECONDS", 30))
