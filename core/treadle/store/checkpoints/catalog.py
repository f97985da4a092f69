"""Lists, verifies and deletes a run's checkpoints. This needs no torch."""

from __future__ import annotations

import builtins
import functools
import hashlib
import json
import math
import re
import secrets
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from treadle import tools
from treadle.errors import Refused
from treadle.files import sync_folder, write_text
from treadle.redaction import is_url

if TYPE_CHECKING:
    from treadle.contracts.model import Weights

WHOLE, PARTIAL = 1, 2
"""The formats. A partial checkpoint leaves out an adapted network's frozen weights."""
FORMAT = PARTIAL
MANIFEST = "manifest.json"
_READERS = 8


class Damaged(Refused):
    """A checkpoint's file is missing or changed."""


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    write_text(folder / MANIFEST, _spelled(content))


def _spelled(content: Mapping[str, Any]) -> str:
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(content).encode())
    return json.dumps({**content, "checksum": checksum}, indent=1) + "\n"


@dataclass(frozen=True)
class SavedCheckpoint:
    path: Path
    step: int
    places: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """By file, the pieces of tensors in it, as far as Treadle has read them."""

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        try:
            text = (self.path / MANIFEST).read_bytes().decode()
            manifest: dict[str, Any] = json.loads(text)
            sound = _spelled({k: v for k, v in manifest.items() if k != "checksum"}) == text
        except OSError as error:
            raise self._unreadable(MANIFEST, error) from None
        except (ValueError, AttributeError):
            sound = False
        if not sound:
            raise Damaged(f"{self.path} is damaged: {MANIFEST} has changed.")
        if manifest["format"] > FORMAT:
            raise Refused(f"{self.path} was written by a newer Treadle. Upgrade to open it.")
        if manifest["step"] != self.step:
            raise Damaged(f"{self.path} is damaged: it holds step {manifest['step']}.")
        if stray := next((name for name in manifest["files"] if Path(name).name != name), None):
            raise Damaged(f"{self.path} is damaged: {MANIFEST} names {stray}, which lies outside.")
        return manifest

    @property
    def metrics(self) -> Mapping[str, float]:
        """What was measured at its step. Empty if it is damaged."""
        try:
            return self.manifest["metrics"]  # type: ignore[no-any-return]
        except Damaged:
            return {}

    @property
    def is_partial(self) -> bool:
        """Whether it holds only what an adapter or `model.freeze` left to train."""
        return bool(self.manifest["format"] == PARTIAL)

    @property
    def weights_only(self) -> bool:
        return "state.json" not in self.manifest["files"]

    def verify(self, share: int = 0, shares: int = 1, prefix: str = "") -> None:
        """Raise `Damaged` unless each file, or each in one share of them, is as it was written."""
        names = [name for name in self.manifest["files"] if name.startswith(prefix)]
        with ThreadPoolExecutor(_READERS) as threads:
            list(threads.map(self._verify_file, names[share::shares]))

    def _verify_file(self, name: str) -> None:
        try:
            with (self.path / name).open("rb") as file:
                digest = hashlib.file_digest(file, xxhash.xxh3_128)
        except OSError as error:
            raise self._unreadable(name, error) from None
        if digest.hexdigest() != self.manifest["files"][name]["xxh3_128"]:
            raise Damaged(f"{self.path} is damaged: {name} has changed.")

    def weights(self) -> Weights:
        """Its whole tensors by name, whichever layout saved them. This verifies their files."""
        from treadle.store.checkpoints.reading import TensorFiles

        self.verify(prefix="model-")
        return TensorFiles(self, "model-").whole

    def drop_state(self) -> None:
        """Keep only the weights."""
        files = self.manifest["files"]
        kept = {name: entry for name, entry in files.items() if name.startswith("model-")}
        if kept != files:
            write_manifest(self.path, self.manifest | {"files": kept})
            sync_folder(self.path)
            self.manifest["files"] = kept
        for file in self.path.glob("state*"):  # Also those that a crash left here last time.
            file.unlink(missing_ok=True)

    def delete(self, *, later: bool = False) -> None:
        """With `later`, in `on_checkpoint`, the space is freed in the background."""
        # Renamed first, so that a crash can't leave what looks like a damaged checkpoint.
        name = f".deleted-{self.path.name}-{secrets.token_hex(4)}"
        doomed = self.path.rename(self.path.with_name(name))
        if not later:
            shutil.rmtree(doomed, ignore_errors=True)

    def _unreadable(self, name: str, error: OSError) -> Refused:
        if isinstance(error, PermissionError):  # No reason to set a sound checkpoint aside.
            return Refused(f"{self.path / name} can't be read: {error.strerror}.")
        missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        problem = "is missing" if missing else f"can't be read ({error.strerror})"
        return Damaged(f"{self.path} is damaged: {name} {problem}.")


@dataclass(frozen=True)
class Checkpoints:
    path: Path

    def list(self) -> builtins.list[SavedCheckpoint]:
        """The complete checkpoints, oldest first."""
        matches = (re.fullmatch(r"step-(\d+)", entry.name) for entry in self.path.glob("step-*"))
        found = [SavedCheckpoint(self.path / m[0], int(m[1])) for m in matches if m]
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def ranked(self, metric: str, mode: str = "min") -> builtins.list[SavedCheckpoint]:
        """Those that have `metric`, best first."""
        measured = [c for c in self.list() if math.isfinite(c.metrics.get(metric, math.nan))]
        return sorted(measured, key=lambda c: c.metrics[metric], reverse=mode == "max")

    def sweep(self, pattern: str = ".deleted-*") -> None:
        """Remove leftovers."""
        for leftover in self.path.glob(pattern):
            shutil.rmtree(leftover, ignore_errors=True)

    def select(self, which: str, metric: str = "val/loss", mode: str = "min") -> SavedCheckpoint:
        """The checkpoint that `last`, `best` or a step names."""
        if not (found := self.list()):
            raise Refused(f"{self.path.parent} has no checkpoint.")
        if which == "last":
            return found[-1]
        if which == "best":
            if not (ranked := self.ranked(metric, mode)):
                raise Refused(f"No checkpoint of {self.path.parent} has a {metric}.")
            return ranked[0]
        for checkpoint in found:
            if which.isdecimal() and checkpoint.step == int(which):
                return checkpoint
        steps = ", ".join(str(checkpoint.step) for checkpoint in found)
        raise Refused(
            f"{self.path.parent} has no checkpoint '{which}'. It has: last, best, {steps}."
        )


def parent_checkpoint(parent: str, cache: Path | None = None) -> SavedCheckpoint:
    """The checkpoint that `run.parent` names: `RUN`, `RUN:STEP`, `RUN:best` or its own folder.

    One in object storage is copied into `cache`.
    """
    if is_url(parent):
        return tools.recovery.parent(parent, cache)
    folder, colon, which = parent.rpartition(":")
    if not colon or Path(parent).is_dir():
        folder, which = parent, "last"
    try:
        if not Path(folder).is_dir():
            raise Refused(f"there is no folder {folder}.")
        if (own := re.fullmatch(r"step-(\d+)", Path(folder).name)) and which == "last":
            return SavedCheckpoint(Path(folder), int(own[1]))
        return Checkpoints(Path(folder) / "checkpoints").select(which)
    except Refused as error:
        raise Refused(f"run.parent: {error}") from None
