"""Lists, verifies and deletes a run's checkpoints. This needs no torch."""

from __future__ import annotations

import builtins
import functools
import json
import math
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from treadle.errors import Refused
from treadle.runs.files import write_text

if TYPE_CHECKING:
    from treadle.contracts.model import Weights

FORMAT = 1
MANIFEST = "manifest.json"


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

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        try:
            text = (self.path / MANIFEST).read_text(encoding="utf-8")
            manifest: dict[str, Any] = json.loads(text)
            sound = _spelled({k: v for k, v in manifest.items() if k != "checksum"}) == text
        except FileNotFoundError:
            raise Damaged(f"{self.path} is damaged: {MANIFEST} is missing.") from None
        except (ValueError, AttributeError):
            sound = False
        if not sound:
            raise Damaged(f"{self.path} is damaged: {MANIFEST} has changed.")
        if manifest["format"] > FORMAT:
            raise Refused(f"{self.path} was written by a newer Treadle. Upgrade to open it.")
        return manifest

    @property
    def metrics(self) -> Mapping[str, float]:
        """What was measured at its step. Empty if it is damaged."""
        try:
            return self.manifest["metrics"]  # type: ignore[no-any-return]
        except Damaged:
            return {}

    @property
    def weights_only(self) -> bool:
        return "state.json" not in self.manifest["files"]

    def verify(self, share: int = 0, shares: int = 1, prefix: str = "") -> None:
        """Raise `Damaged` unless each file, or each in one share of them, is as it was written."""
        files = [item for item in self.manifest["files"].items() if item[0].startswith(prefix)]
        for name, written in files[share::shares]:
            digest = xxhash.xxh3_128()
            try:
                with (self.path / name).open("rb") as file:
                    while block := file.read(1 << 24):
                        digest.update(block)
            except FileNotFoundError:
                raise Damaged(f"{self.path} is damaged: {name} is missing.") from None
            if digest.hexdigest() != written["xxh3_128"]:
                raise Damaged(f"{self.path} is damaged: {name} has changed.")

    def weights(self) -> Weights:
        """Its whole tensors by name, whichever layout saved them. This verifies their files."""
        from treadle.checkpoints.reading import TensorFiles

        self.verify(prefix="model-")
        return TensorFiles(self, "model-").whole

    def drop_state(self) -> None:
        """Keep only the weights."""
        files = self.manifest["files"]
        kept = {name: entry for name, entry in files.items() if name.startswith("model-")}
        if kept != files:
            write_manifest(self.path, self.manifest | {"files": kept})
            for name in files.keys() - kept.keys():
                (self.path / name).unlink(missing_ok=True)
            self.manifest["files"] = kept

    def delete(self) -> None:
        # Renamed first, so that a crash can't leave what looks like a damaged checkpoint.
        doomed = self.path.rename(self.path.with_name(f".deleted-{self.path.name}"))
        shutil.rmtree(doomed, ignore_errors=True)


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


def parent_checkpoint(parent: str) -> SavedCheckpoint:
    """The checkpoint that `run.parent` names."""
    folder, colon, which = parent.rpartition(":")
    if not colon or Path(parent).is_dir():
        folder, which = parent, "last"
    try:
        if not Path(folder).is_dir():
            raise Refused(f"there is no folder {folder}.")
        return Checkpoints(Path(folder) / "checkpoints").select(which)
    except Refused as error:
        raise Refused(f"run.parent: {error}") from None
