"""Puts an export into object storage, and never over files that no export wrote."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from treadle.config.resolved import default_cache
from treadle.errors import Refused
from treadle_tools.inference.exporting import FORMAT, RECORD
from treadle_tools.recovery import layout
from treadle_tools.recovery.storage import Storage, patience, retried


@contextlib.contextmanager
def draft_for(url: str) -> Iterator[Path]:
    """A folder to export into, whose content is at `url` once the block has ended well."""
    storage = Storage(url, "OUT")
    if storage.local_path:
        yield storage.local_path
        return
    _earlier_files(storage)
    cache = Path(default_cache())  # A container's /tmp is often too small for a model.
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=cache) as folder:
        yield Path(folder)
        _publish(Path(folder), storage)


def _earlier_files(storage: Storage) -> list[str]:
    """What an earlier export wrote there. Any other place must be empty."""
    if not retried(storage.entries):
        return []
    record = retried(lambda: layout.read_json(storage, RECORD))
    if not isinstance(record.get("files"), list):
        raise Refused(
            f"{storage.url} holds files, and was not written by `treadle export`. Choose a new or "
            "empty place."
        )
    if record.get("format", FORMAT) > FORMAT:
        raise Refused(f"{storage.url} was exported by a newer Treadle. Choose another place.")
    return list(record["files"])


def _publish(folder: Path, storage: Storage) -> None:
    """Upload the export in `folder`. An earlier one is replaced, and files added to it are kept."""
    earlier, record = _earlier_files(storage), json.loads((folder / RECORD).read_bytes())
    if taken := {*record["files"]} & {*retried(storage.entries)} - {*earlier}:
        name = min(taken)
        raise Refused(f"{storage.url}/{name} is not from an export. Move it, or export elsewhere.")
    names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
    # Listed before they are sent, so that an export which dies here can be run again.
    unfinished = record | {"step": None, "files": sorted({*earlier, *record["files"]})}
    waiting = sorted(names, key=lambda name: name == RECORD)

    def send() -> None:
        storage.write(RECORD, json.dumps(unfinished).encode())
        for name in storage.files():
            if name.partition("/")[0] in earlier and name not in names:
                storage.delete(name)
        while waiting:
            storage.upload(folder / waiting[0], waiting[0])
            waiting.pop(0)

    retried(send, patience())
