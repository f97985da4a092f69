"""Reads a large file in order, with several reads under way. One alone leaves most disks idle."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

_READERS = 8


def read_ahead(path: Path, block: int = 1 << 24) -> Iterator[bytes]:
    def read(offset: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(block)

    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(_READERS) as threads:
        for offset in range(0, path.stat().st_size, block):
            pending.append(threads.submit(read, offset))
            if len(pending) > _READERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
