"""Reads a run that lies in object storage, through a copy in the cache."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from treadle.config.resolved import default_cache
from treadle.console import log
from treadle.data import digest, locked
from treadle.errors import Refused
from treadle.files import write_text
from treadle.redaction import without_secrets
from treadle.store.checkpoints.catalog import MANIFEST, Damaged, SavedCheckpoint, folder_name
from treadle.store.folder import RunFolder
from treadle_tools.recovery import layout
from treadle_tools.recovery.fetching import download_manifests
from treadle_tools.recovery.storage import Storage, Unavailable, retried

_DESCRIBES_THE_MODEL = (MANIFEST, "config.yaml", "data.json", "recipe", "tokenizer", "model")


@dataclass(frozen=True)
class RunCopy(RunFolder):
    """The files that describe a remote run's model. A checkpoint is fetched when it is chosen."""

    storage: Storage = field(compare=False, repr=False)
    cache: Path

    @classmethod
    def of(cls, url: str, key: str, cache: Path | None = None) -> RunCopy:
        """This fetches nothing yet."""
        cache, shown = cache or Path(default_cache()), without_secrets(url).rstrip("/")
        name = re.sub(r"[^\w.-]", "-", shown.rpartition("/")[2]).strip(".") or "run"
        return cls(cache / "remote" / digest(shown) / name, Storage(url, key), cache)

    def refresh(self) -> RunCopy:
        with locked(self.path, f"fetching {self.storage.url}"):
            retried(self._download_description)
        return self

    def checkpoint(
        self, which: str, metric: str = "val/loss", mode: str = "min", prefix: str | None = ""
    ) -> SavedCheckpoint:
        """With its files whose names begin with `prefix`, or for None with only its manifest."""
        with locked(self.path, f"fetching {self.storage.url}"):
            return retried(lambda: self._download_checkpoint(which, metric, mode, prefix))

    def _download_description(self) -> None:
        if not {MANIFEST, "config.yaml"} <= set(self.storage.entries()):
            raise Refused(
                f"{self.storage.key}: there is no run at {self.storage.url}. Give the URL that was "
                "its run.remote."
            )
        for name in self.storage.files():
            if layout.is_record(name) and name.partition("/")[0] in _DESCRIBES_THE_MODEL:
                self.storage.download(name, self.path / name)
        (self.path / "model").mkdir(exist_ok=True)  # Object storage has no empty folders.

    def _download_checkpoint(
        self, which: str, metric: str, mode: str, prefix: str | None
    ) -> SavedCheckpoint:
        listed = layout.committed_in(self.storage)
        choices = download_manifests(self.storage, listed, self.path / "listed")
        try:
            chosen = choices.select(which, metric, mode)
        except Refused as error:
            problem = str(error).replace(str(self.path), self.storage.url)
            raise Refused(f"{self.storage.key}: {problem}") from None
        if prefix is None:
            return chosen
        by_step = {remote.step: remote for remote in listed}
        for copy in self.checkpoints.list():
            if copy.step not in by_step:
                copy.delete()
        if not (place := self.checkpoints.path / chosen.path.name).exists():
            log.info(f"Fetching step {chosen.step:,} from {self.storage.url}")
        try:
            return layout.download_checkpoint(self.storage, by_step[chosen.step], place, prefix)
        except Damaged:
            if layout.committed_in(self.storage) == listed:
                raise
            raise Unavailable(f"The run at {self.storage.url} has saved again.") from None


def parent(url: str, cache: Path | None) -> SavedCheckpoint:
    """What `fetch_parent` last found, so that ranks agree and need no network."""
    copy, which = _split(url, cache)
    note = copy.path / f".parent-{which}"
    if note.exists():
        step = int(note.read_text())
        found = SavedCheckpoint(copy.checkpoints.path / folder_name(step), step)
        if (found.path / MANIFEST).exists():
            return found
    return fetch_parent(url, cache, whole=True)


def fetch_parent(url: str, cache: Path | None, whole: bool) -> SavedCheckpoint:
    """The checkpoint that `run.parent` names now. Unless `whole`, only its manifest is fetched."""
    copy, which = _split(url, cache)
    found = copy.refresh().checkpoint(which, prefix="" if whole else None)
    if whole:
        for name in {which, str(found.step)}:
            write_text(copy.path / f".parent-{name}", str(found.step))
    return found


def _split(parent: str, cache: Path | None) -> tuple[RunCopy, str]:
    """`parent` is `URL`, `URL:last`, `URL:best`, `URL:STEP` or the URL of a checkpoint."""
    match = re.fullmatch(r"(.*?)(?:/checkpoints/step-0*(\d+))?/?(?::(last|best|\d+))?", parent)
    assert match is not None
    return RunCopy.of(match[1], "run.parent", cache), match[3] or match[2] or "last"
