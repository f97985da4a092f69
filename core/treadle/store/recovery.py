"""What the core asks of the tool that mirrors a run to `run.remote` and repairs its folder."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from treadle.config import registry

if TYPE_CHECKING:
    from treadle.config.resolved import Config
    from treadle.store.checkpoints.catalog import SavedCheckpoint
    from treadle.store.lease import Lease


class Recovery(Protocol):
    def recover(self, config: Config) -> None:
        """Repair the run's folder, and fetch what its remote has that is newer."""

    def mirrored(self, config: Config, lease: Lease) -> AbstractContextManager[None]:
        """Upload while inside. Leaving raises `Failed` if a finished run isn't all there."""

    def parent(self, url: str, cache: Path | None) -> SavedCheckpoint:
        """A copy in the cache of the checkpoint that `URL` or `URL:WHICH` names."""


def recovery() -> Recovery:
    found: Recovery = registry.load_default("recovery")
    return found
