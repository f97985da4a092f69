"""The layout of a run folder. Reading one executes nothing."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from treadle.contracts.dataset import Prepared, StoreInfo
from treadle.errors import Refused
from treadle.files import write_json
from treadle.store import rows
from treadle.store.checkpoints.catalog import Checkpoints
from treadle.store.lease import Lease

if TYPE_CHECKING:
    from treadle.config.resolved import Config

FORMAT = 1
REPAIR = "The `treadle train` command that began the run repairs it, and keeps the checkpoints."

State = Literal["created", "running", "stopped", "failed", "done"]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))  # A notebook gives text.

    def config(self) -> Config:
        from treadle.config.resolved import Config

        return Config.read(self.path)

    def exists(self) -> bool:
        return (self.path / "manifest.json").exists()

    def has_lost_manifest(self) -> bool:
        """Whether it is a run folder in all but that its manifest is missing or damaged."""
        with contextlib.suppress(Refused):
            if self._read("manifest.json"):
                return False
        return (self.path / "config.yaml").exists() and (self.path / "data.json").exists()

    def manifest(self) -> dict[str, Any]:
        manifest = self._read("manifest.json")
        if not isinstance(version := manifest.get("format", FORMAT), int):
            raise Refused(f"{self.path / 'manifest.json'} is damaged: its format is {version!r}.")
        if version > FORMAT:
            raise Refused(f"{self.path} was written by a newer Treadle. Upgrade to open it.")
        return manifest

    def metrics(self) -> list[dict[str, Any]]:
        return rows.read(self.metrics_file)

    def iter_metrics(self, name: str | None = None) -> Iterator[dict[str, Any]]:
        """The rows of `metrics` one at a time, for long runs. With `name`, those that hold it."""
        return rows.stream(self.metrics_file, name)

    def texts(self) -> list[dict[str, Any]]:
        """What callbacks gave to `log_text`: rows of `step`, `name` and `text`."""
        return rows.read(self.texts_file)

    def status(self) -> dict[str, Any]:
        """`state`, and once training has begun, `step`, `steps`, a `message` and `stages` done."""
        status = {"state": "created"} | self._read("status.json")
        if not isinstance(status.get("stages", []), list):
            raise Refused(f"{self.path / 'status.json'} is damaged: `stages` is no list. {REPAIR}")
        return status

    def state(self) -> State:
        """As last recorded, except that a running run whose process is gone has failed."""
        state: State = self.status()["state"]
        return "failed" if state == "running" and not self.is_held() else state

    def is_held(self) -> bool:
        """Whether a live process is writing to it."""
        return Lease.newest(self.path).is_live()

    def has_done(self, stages: Iterable[str]) -> bool:
        """Whether training and each later one of `stages` is complete."""
        return {"train", *stages} - {"prepare"} <= set(self.status().get("stages", ()))

    def update_status(self, **changes: Any) -> None:
        write_json(self.path / "status.json", self.status() | changes)

    def prepared(self) -> Prepared | None:
        """The data that the ranks open, once it is prepared."""
        if not (stored := self._read("data.json")):
            return None
        stores = tuple(StoreInfo(**store) for store in stored["stores"])
        stored.update(stores=stores, notes=tuple(stored["notes"]))
        return Prepared(**stored)

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def texts_file(self) -> Path:
        return self.path / "texts.jsonl"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    def _read(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except ValueError as error:
            raise Refused(f"{self.path / name} is damaged: {error}. {REPAIR}") from None
        if not isinstance(value, dict):
            raise Refused(f"{self.path / name} is damaged: it holds no JSON object. {REPAIR}")
        return value
