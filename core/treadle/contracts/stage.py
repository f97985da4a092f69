"""The `stage` kind: a piece of work that follows training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from treadle.contracts.component import Component

if TYPE_CHECKING:
    from treadle.store.folder import RunFolder


class Stage(Component, ABC):
    """Runs after `train`, in one process, wherever the launcher puts it.

    A recipe names it in `run.stages`, and it is made without arguments. Once `run` has returned,
    it is not repeated. If `run` raises or is interrupted, the same command calls it again.
    """

    after: ClassVar[tuple[str, ...]] = ()
    """Stages that go first, if the run has them. Otherwise the order is that of `run.stages`."""
    needs_gpu: ClassVar[bool] = False
    """Whether a scheduler should give it one GPU."""

    @abstractmethod
    def run(self, folder: RunFolder) -> None:
        """Do the work. It may add files to the run folder, and must leave the checkpoints alone."""
