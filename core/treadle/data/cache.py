"""Keys, locks and atomic writes for a cache that processes and machines share.

Whatever appears under its final name is complete, so a lock only saves work from being done twice.
"""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from filelock import FileLock, Timeout

from treadle.data.progress import say
from treadle.files import write_json

T = TypeVar("T")


def digest(*values: Any) -> str:
    """A hash of JSON values that is the same in every process."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def read_json(path: Path) -> Any:
    """The value in `path`, or None if the file is missing or was torn by a power cut."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def remembered(cache: Path, key: str, compute: Callable[[], T]) -> T:
    """The JSON value that `compute` gave when it was first called with this `key`."""
    path = cache / "facts" / key[:2] / f"{key}.json"
    if (entry := read_json(path)) is None:
        entry = {"value": compute()}
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, entry, sync=False)  # There may be one for each file of a corpus.
    value: T = entry["value"]
    return value


def lock_for(path: Path) -> FileLock:
    """The lock that guards the making of `path`. A holder that dies releases it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f"{path.name}.lock"))


@contextmanager
def locked(path: Path, work: str) -> Iterator[None]:
    """Be the only process making `path`, after saying so if another is already doing `work`."""
    lock = lock_for(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        say(f"Waiting for another process that is {work}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def drafted(folder: Path, prefix: str) -> Iterator[Path]:
    """An empty folder that becomes `folder` if the block ends well.

    The caller holds a lock on `prefix`, so other drafts with it were left by killed processes.
    """
    for stale in folder.parent.glob(f".{prefix}.*"):
        shutil.rmtree(stale, ignore_errors=True)
    draft = folder.with_name(f".{prefix}.{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another process finished the same work first.
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
