"""The `launcher` slot: where stages run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from treadle.contracts.component import Component
from treadle.errors import Refused

if TYPE_CHECKING:
    from treadle.contracts.hardware import Hardware
    from treadle.job.job import Job
    from treadle.store.folder import RunFolder
    from treadle_tools.doctor.examination import Examination


@dataclass(kw_only=True)
class Launcher(Component, ABC):
    """Runs a job's stages somewhere.

    `state`, `cancel` and `logs` are class methods, so that nothing is built from a run folder.
    """

    devices: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """GPUs on each node, or processes on a CPU. `auto` is every GPU, or one process."""
    nodes: Annotated[int, Field(ge=1)] = 1
    """Machines."""
    restarts: Annotated[int, Field(ge=0)] = 0
    """How many times to resume after a crash."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Environment variables for the processes that it starts. Passwords aren't recorded."""

    submits: ClassVar[bool] = False
    """Whether `launch` returns before the run ends. `state` then tells how it goes."""

    @abstractmethod
    def launch(self, job: Job) -> int:
        """Run or submit `job`, whose settings have been checked, and return the exit status."""

    def expecting(self, job: Job) -> AbstractContextManager[object]:
        """Open from before `job` is checked until `launch` ends, for work that can start early."""
        return nullcontext()

    def shape(self, hardware: Hardware) -> tuple[int, int]:
        """The number of nodes, and of ranks on each."""
        return self.nodes, hardware.count if self.devices == "auto" else self.devices

    def hardware(self) -> Hardware | None:
        """What the ranks will run on, if that isn't this machine."""
        return None

    def replica(self) -> int | None:
        """If something started several copies of this command, which this is, counted from 0.

        `launch` then gets a job that is not checked yet, and calls `Job.check` on copy 0.
        """
        return None

    def examine(self, examination: Examination) -> int:
        """For `treadle doctor`: have `examination.run` called where the ranks would run."""
        raise Refused(f"launcher: {type(self).__name__} does not support `treadle doctor`.")

    @classmethod
    def state(cls, folder: RunFolder) -> str | None:
        """`queued`, `running` or `failed`, if a scheduler knows more than the folder does."""
        return None

    @classmethod
    def cancel(cls, folder: RunFolder) -> bool:
        """Stop a run that a scheduler holds, and say whether there was one."""
        return False

    @classmethod
    def logs(cls, folder: RunFolder) -> list[Path]:
        """The files that `treadle logs` follows, in the order of the stages."""
        return [folder.log(0)]
