"""The `launcher` slot: where stages run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from treadle.contracts.component import Component

if TYPE_CHECKING:
    from treadle.hardware import Hardware
    from treadle.job import Job
    from treadle.runs.folder import RunFolder


@dataclass(kw_only=True)
class Launcher(Component, ABC):
    """Runs a job's stages somewhere."""

    devices: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """GPUs on each node, or processes on a CPU. `auto` is every GPU, or one process."""
    nodes: Annotated[int, Field(ge=1)] = 1
    """Machines."""
    restarts: Annotated[int, Field(ge=0)] = 0
    """How many times to resume after a crash."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Environment variables for every stage. They are recorded in config.yaml: no secrets."""

    @abstractmethod
    def launch(self, job: Job) -> int:
        """Run or submit `job`, whose settings have been checked, and return the exit status."""

    def shape(self, hardware: Hardware) -> tuple[int, int]:
        """The number of nodes, and of ranks on each."""
        return self.nodes, hardware.count if self.devices == "auto" else self.devices

    def hardware(self) -> Hardware | None:
        """What the ranks will run on, if that isn't this machine."""
        return None

    def state(self, folder: RunFolder) -> str | None:
        """`queued`, `running` or `failed`, if a scheduler knows more than the folder does."""
        return None

    def cancel(self, folder: RunFolder) -> bool:
        """Stop a run that a scheduler holds, and say whether there was one."""
        return False

    def run_on_nodes(self, command: Sequence[str], folder: str) -> int:
        """For `treadle doctor`: run `command` once on each node, with the rendezvous set up."""
        raise NotImplementedError
