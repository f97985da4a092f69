"""Makes a remote hold what a run folder holds now, in an order that is safe to cut at any point.

1. The record, so that metrics.jsonl reaches at least as far as any checkpoint there.
2. Each new checkpoint, newest first, with its manifest last.
3. Only then are the checkpoints deleted that the folder no longer has.
4. status.json, which so never says `done` before the last checkpoint has arrived.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from treadle.config.resolved import Config
from treadle.errors import Refused
from treadle.store.checkpoints.catalog import MANIFEST, Damaged, SavedCheckpoint
from treadle.store.folder import RunFolder
from treadle.store.lease import Lease
from treadle_tools.recovery import layout
from treadle_tools.recovery.holding import link_or_copy
from treadle_tools.recovery.layout import Ledger, RemoteCheckpoint, Standing
from treadle_tools.recovery.storage import Storage, Unavailable

_STATUS, _SKIPS = "status.json", "skips.json"
_OF_ONE_HISTORY = (_SKIPS, "metrics.jsonl", "texts.jsonl")
"""Left from an attempt that never reached a checkpoint, these would pass for this one's."""
_LARGE = 1 << 24


class Uploader:
    def __init__(self, config: Config, lease: Lease) -> None:
        assert config.run.remote is not None
        self.storage = Storage(config.run.remote, "run.remote")
        self._config, self._lease, self._folder = config, lease, RunFolder(lease.folder)
        self._snapshot = lease.folder / f".uploading-{lease.number}"
        self._ledger = Ledger(uuid.uuid4().hex, {})
        self._has_claimed = False
        self._arrived: dict[str, bytes] = {}
        """By folder, the manifest of each checkpoint that is known to be there."""

    def claim(self) -> None:
        """Become the remote's only writer. Refuses one that is another run's, or is ahead."""
        if self._has_claimed:
            return
        standing = Standing.of(self.storage, self._config)
        standing.refuse_a_twin(self._folder, self.storage.url)
        step = max((checkpoint.step for checkpoint in self._folder.checkpoints.list()), default=-1)
        if (earlier := Ledger.read(self._folder.path)).is_current(standing):
            self._ledger.files = earlier.files
        elif standing.is_ahead_of(self._folder, step):
            raise Refused(
                f"run.remote: {self.storage.url} is further on than {self._folder.path}, so "
                "nothing is written over it. The same command fetches it and goes on from there."
            )
        elif standing.manifest:
            self._ledger.files = {name: [] for name in _OF_ONE_HISTORY}
        marker = {
            "format": layout.FORMAT,
            "writer": self._ledger.writer,
            "identity": self._config.identity,
        }
        self.storage.write(layout.WRITER, json.dumps(marker).encode())
        self._has_claimed = True
        self._ledger.write(self._folder.path)
        for leftover in self._folder.path.glob(".uploading-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def upload(self) -> None:
        """One pass. It works from a snapshot, which retention and roll-backs can't disturb."""
        self.claim()
        if not self._folder.exists():
            return
        self._check_writer()
        self._snapshot.mkdir(exist_ok=True)
        try:
            # Read in the reverse of the order of writing, so that each covers those before it.
            status = self._take([_STATUS])
            checkpoints = self._take_checkpoints()
            names = [name for name in self._record_files() if name not in (_STATUS, _SKIPS)]
            record = self._take(sorted(names, key=lambda name: name != MANIFEST))
            self._send(self._take([_SKIPS]) | record)
            self._send_checkpoints(checkpoints)
            self._delete_lost_files()
            self._send(status)
        finally:
            shutil.rmtree(self._snapshot, ignore_errors=True)
            with contextlib.suppress(OSError):  # It only saves work, and the disk may be full.
                self._ledger.write(self._folder.path)

    def _check_writer(self) -> None:
        self._lease.check()
        writer = layout.read_json(self.storage, layout.WRITER).get("writer")
        if writer is None:
            self._has_claimed, self._arrived, self._ledger.files = False, {}, {}
            raise Unavailable(
                f"run.remote: {self.storage.url} has been emptied. All is sent again."
            )
        if writer != self._ledger.writer:
            raise Refused(
                f"run.remote: another process has taken over {self.storage.url}, so this one no "
                "longer writes to it. Stop one of the two."
            )

    def _record_files(self) -> Iterator[str]:
        for parent, folders, files in os.walk(self._folder.path):
            folders[:] = [name for name in folders if name[0] != "."]
            paths = (Path(parent, name) for name in files)
            names = (str(path.relative_to(self._folder.path)) for path in paths if path.is_file())
            yield from filter(layout.is_record, names)

    def _take(self, names: list[str]) -> dict[str, list[int]]:
        """Put those that have changed into the snapshot, and give their versions."""
        taken = {}
        for name in names:
            source, target = self._folder.path / name, self._snapshot / name
            with contextlib.suppress(FileNotFoundError):
                if (version := layout.version(source)) != self._ledger.files.get(name):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    may_grow = source.suffix in (".jsonl", ".log") or version[0] < _LARGE
                    (shutil.copyfile if may_grow else link_or_copy)(source, target)
                    taken[name] = version
        return taken

    def _take_checkpoints(self) -> list[SavedCheckpoint]:
        """All that the folder has. The files are taken only of those that are yet to be sent."""
        while True:
            found, taken = self._folder.checkpoints.list(), []
            shutil.rmtree(self._snapshot / "checkpoints", ignore_errors=True)
            for checkpoint in found:
                with contextlib.suppress(FileNotFoundError, Damaged):
                    taken.append(self._take_checkpoint(checkpoint))
            # One that went meanwhile may have had a successor that isn't in this list.
            if len(taken) == len(found) or self._folder.checkpoints.list() == found:
                return taken

    def _take_checkpoint(self, checkpoint: SavedCheckpoint) -> SavedCheckpoint:
        name = f"checkpoints/{checkpoint.path.name}"
        copy = SavedCheckpoint(self._snapshot / name, checkpoint.step)
        copy.path.mkdir(parents=True)
        manifest = (checkpoint.path / MANIFEST).read_bytes()
        (copy.path / MANIFEST).write_bytes(manifest)
        if self._arrived.get(name) != manifest:
            for file in copy.manifest["files"]:
                link_or_copy(checkpoint.path / file, copy.path / file)
            if (checkpoint.path / MANIFEST).read_bytes() != manifest:  # It was saved again.
                shutil.rmtree(copy.path)
                return self._take_checkpoint(checkpoint)
        return copy

    def _send(self, versions: dict[str, list[int]]) -> None:
        for name, version in versions.items():
            self.storage.upload(self._snapshot / name, name)
            self._ledger.files[name] = version

    def _send_checkpoints(self, checkpoints: list[SavedCheckpoint]) -> None:
        if not checkpoints:
            return
        there = {remote.folder: remote for remote in layout.checkpoints_in(self.storage)}
        for checkpoint in reversed(checkpoints):
            name = f"checkpoints/{checkpoint.path.name}"
            manifest = (checkpoint.path / MANIFEST).read_bytes()
            if self._arrived.get(name) != manifest:
                self._send_checkpoint(checkpoint, there.get(name, RemoteCheckpoint(name, {})))
                self._arrived[name] = manifest
        kept = {f"checkpoints/{checkpoint.path.name}" for checkpoint in checkpoints}
        # Of a run that keeps all its checkpoints, the folder may have only the newest.
        keeps_all = layout.retention(self._config).get("keep_last") is None
        for remote in layout.checkpoints_in(self.storage):
            is_whole = remote.is_committed and not remote.folder.endswith(layout.STAND_IN)
            is_older = remote.step < checkpoints[-1].step
            if remote.folder not in kept and not (keeps_all and is_whole and is_older):
                self._delete(remote)

    def _send_checkpoint(self, checkpoint: SavedCheckpoint, remote: RemoteCheckpoint) -> None:
        files = checkpoint.manifest["files"]
        before = layout.read_json(self.storage, f"{remote.folder}/{MANIFEST}").get("files", {})
        changed = [
            name
            for name, entry in files.items()
            if before.get(name) != entry or remote.sizes.get(name) != entry["bytes"]
        ]
        if changed and remote.is_committed:
            # The step was saved anew. What is there may be the only checkpoint, and is about to go.
            self._commit(checkpoint, remote.folder + layout.STAND_IN, list(files))
            self.storage.delete(f"{remote.folder}/{MANIFEST}")
        self._commit(checkpoint, remote.folder, changed)
        for name in remote.sizes.keys() - {MANIFEST, *files}:
            self.storage.delete(f"{remote.folder}/{name}")

    def _commit(self, checkpoint: SavedCheckpoint, folder: str, files: list[str]) -> None:
        for name in files:
            self.storage.upload(checkpoint.path / name, f"{folder}/{name}")
        self._check_writer()
        self.storage.upload(checkpoint.path / MANIFEST, f"{folder}/{MANIFEST}")

    def _delete(self, remote: RemoteCheckpoint) -> None:
        self._check_writer()
        self._arrived.pop(remote.folder, None)
        for name in sorted(remote.sizes, key=lambda name: name != MANIFEST):
            self.storage.delete(f"{remote.folder}/{name}")

    def _delete_lost_files(self) -> None:
        """Only those that a mirror put there: files that someone else has added stay."""
        for name in [
            name for name in self._ledger.files if not (self._folder.path / name).exists()
        ]:
            self.storage.delete(name)
            del self._ledger.files[name]
