"""What a remote holds, and whether it is this run's.

A remote is laid out as a run folder. A checkpoint there is whole if it has its manifest, which is
written last and deleted first. `.mirror.json` names the one process that may write.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.config.resolved import Config
from treadle.errors import Refused
from treadle.files import write_json
from treadle.store import skips
from treadle.store.checkpoints.catalog import MANIFEST, Damaged, SavedCheckpoint
from treadle.store.folder import RunFolder
from treadle_tools.provenance.manifest import differences
from treadle_tools.recovery.storage import Storage

FORMAT = 1
WRITER = ".mirror.json"
STAND_IN = ".stand-in"
"""Ends the name of a checkpoint's second copy, which exists while the first is being replaced."""

_LEDGER = ".mirrored.json"
_CHECKPOINT_FILE = re.compile(rf"(checkpoints/step-\d+(?:{re.escape(STAND_IN)})?)/([^/]+)")


def is_record(name: str) -> bool:
    """Whether a file is mirrored, other than as part of a checkpoint.

    Slurm's job numbers mean nothing elsewhere, and W&B's files are made from metrics.jsonl.
    """
    parts = name.split("/")
    if any(part.startswith(".") or part == "__pycache__" for part in parts):
        return False
    return parts[0] not in ("checkpoints", "slurm", "wandb") or name == "wandb/treadle.json"


@dataclass(frozen=True)
class RemoteCheckpoint:
    folder: str
    sizes: dict[str, int]

    @property
    def step(self) -> int:
        return int(self.folder.removesuffix(STAND_IN).rpartition("-")[2])

    @property
    def is_committed(self) -> bool:
        return MANIFEST in self.sizes


def checkpoints_in(storage: Storage) -> list[RemoteCheckpoint]:
    """Oldest first, with those whose upload or deletion was cut short."""
    sizes: dict[str, dict[str, int]] = defaultdict(dict)
    for name, size in storage.files("checkpoints").items():
        if match := _CHECKPOINT_FILE.fullmatch(name):
            sizes[match[1]][match[2]] = size
    found = [RemoteCheckpoint(folder, files) for folder, files in sizes.items()]
    return sorted(found, key=lambda checkpoint: (checkpoint.step, checkpoint.folder))


def committed_in(storage: Storage) -> list[RemoteCheckpoint]:
    """One for each step, oldest first."""
    return list({c.step: c for c in checkpoints_in(storage) if c.is_committed}.values())


def download_checkpoint(
    storage: Storage, remote: RemoteCheckpoint, folder: Path, prefix: str = ""
) -> SavedCheckpoint:
    """Fetch the files of `prefix` that `folder` lacks. Raises `Damaged` unless all are sound."""
    place = f"{storage.url}/{remote.folder}"
    before = (folder / MANIFEST).read_bytes() if (folder / MANIFEST).exists() else None
    if not storage.download(f"{remote.folder}/{MANIFEST}", folder / MANIFEST):
        raise Damaged(f"{place} has been deleted.")
    local = SavedCheckpoint(folder, remote.step)
    is_same = before == (folder / MANIFEST).read_bytes()
    try:
        for name in local.manifest["files"]:
            if not is_same:
                (folder / name).unlink(missing_ok=True)
            if name.startswith(prefix) and not (folder / name).exists():
                storage.download(f"{remote.folder}/{name}", folder / name)
        local.verify(prefix=prefix)
    except Damaged as error:
        (folder / MANIFEST).unlink()  # So that the next attempt trusts none of these files.
        raise Damaged(str(error).replace(str(folder), place)) from None
    return local


def read_json(storage: Storage, name: str) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        value = json.loads(storage.read(name) or b"{}")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


@dataclass(frozen=True)
class Standing:
    """How far the run on a remote has come."""

    manifest: dict[str, Any]
    writer: str | None
    checkpoints: list[RemoteCheckpoint]
    progress: tuple[int, int, int]

    @classmethod
    def of(cls, storage: Storage, config: Config) -> Standing:
        """Refuses a remote that holds anything but this run."""
        entries = storage.entries()
        manifest, marker = read_json(storage, MANIFEST), read_json(storage, WRITER)
        if marker.get("format", FORMAT) > FORMAT:
            raise Refused(f"run.remote: a newer Treadle wrote {storage.url}. Upgrade to use it.")
        theirs = manifest if "identity" in manifest else marker
        if not theirs and (others := [name for name in entries if name[0] != "."]):
            raise Refused(
                f"run.remote: {storage.url} holds {others[0]}, and is not a run. Give each run a "
                f"place of its own: run.remote={storage.url}/{config.dir.name}"
            )
        if theirs and (lines := differences(theirs, config)):
            raise Refused(
                f"run.remote: {storage.url} holds a different run:\n  " + "\n  ".join(lines) + "\n"
                "Choose another run.remote. To go on from that run with new settings, also add "
                f"run.parent={storage.url}"
            )
        checkpoints = committed_in(storage)
        progress = (
            len(read_json(storage, "skips.json").get("skips", ())),
            checkpoints[-1].step if checkpoints else -1,
            len(read_json(storage, "status.json").get("stages") or ()),
        )
        return cls(manifest, marker.get("writer"), checkpoints, progress)

    def is_ahead_of(self, folder: RunFolder, step: int) -> bool:
        """Of a folder that would resume from `step`. A roll-back is progress, though steps fall."""
        if not self.checkpoints or step < 0:
            return bool(self.checkpoints)
        stages = folder.status().get("stages", ())
        return self.progress > (len(skips.read(folder.path)), step, len(stages))

    def refuse_a_twin(self, folder: RunFolder, url: str) -> None:
        """Two runs with the same settings may still differ, as in their data or their rounding."""
        if not (self.checkpoints and self.manifest and folder.checkpoints.list()):
            return
        ours = folder.manifest()
        if ours.get("id") != self.manifest.get("id") and not ours.get("rebuilt"):
            raise Refused(
                f"run.remote: {url} holds another run with these settings, which was trained apart "
                f"from the one in {folder.path}. Choose another run.remote to go on with this one, "
                "or another run.dir to go on with that one."
            )


@dataclass
class Ledger:
    """A run folder's note of what it and its remote have in common."""

    writer: str | None
    """The remote's writer when this was last true."""
    files: dict[str, list[int]]
    """By name, the `version` of each file of the record."""

    @classmethod
    def read(cls, folder: Path) -> Ledger:
        try:
            return cls(**json.loads((folder / _LEDGER).read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls(None, {})

    def write(self, folder: Path) -> None:
        write_json(folder / _LEDGER, vars(self))

    def is_current(self, standing: Standing) -> bool:
        """Whether no other folder has written to the remote since."""
        return self.writer is not None and self.writer == standing.writer


def version(file: Path) -> list[int]:
    facts = file.stat()
    return [facts.st_size, facts.st_mtime_ns]


def retention(config: Config) -> dict[str, Any]:
    """The settings of the callback that deletes checkpoints. Empty if there is none."""
    return next((own for own in config.tree["callbacks"].values() if "keep_best" in own), {})
