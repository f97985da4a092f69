"""Reads log files as they grow."""

import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path

_BYTES_A_LINE = 1000


class Follower:
    def __init__(self, lines: int | None) -> None:
        """Of each file that exists at the first `news`, only the last `lines` are given."""
        self._lines = lines
        self._open: dict[Path, tuple[int, codecs.IncrementalDecoder]] = {}
        self._last: Path | None = None

    def news(self, files: Sequence[Path]) -> Iterator[str]:
        """What has been added, under the file's name where there are several."""
        for path in filter(Path.is_file, files):
            if text := self._read(path):
                if len(files) > 1 and path != self._last:
                    yield f"==> {path.name} <==\n"
                self._last = path
                yield text
        self._lines = None

    def _read(self, path: Path) -> str:
        fresh = (0, codecs.getincrementaldecoder("utf-8")(errors="replace"))
        offset, decoder = self._open.get(path, fresh)
        with path.open("rb") as file:
            size = file.seek(0, 2)
            if self._lines is not None:
                offset = max(0, size - _BYTES_A_LINE * self._lines)
            file.seek(offset if offset <= size else 0)
            text = decoder.decode(file.read())
            self._open[path] = (file.tell(), decoder)
        return text if self._lines is None else "".join(text.splitlines(True)[-self._lines :])
