"""Runs a job on this machine."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle import Finding, Hardware, Job, Launcher, Plan, Refused
from treadle_plugins.launchers import platforms, processes, standby
from treadle_plugins.launchers.attempts import run_stages
from treadle_plugins.launchers.external import External, too_few_cores
from treadle_plugins.launchers.processes import Outcome, run_ranks

if TYPE_CHECKING:
    from treadle import Examination

log = logging.getLogger("treadle")


@dataclass(kw_only=True)
class Local(Launcher):
    """Prepares the data, then starts one process for each device of this machine.

    Under torchrun, srun or a container platform it hands over to `external`.
    """

    def replica(self) -> int | None:
        return External().replica()

    def shape(self, hardware: Hardware) -> tuple[int, int]:
        external = self._external()
        return external.shape(hardware) if external else super().shape(hardware)

    def check(self, plan: Plan) -> Iterator[Finding]:
        if external := self._external():
            yield from external.check(plan)
        elif plan.hardware.origin == "detected":
            yield from self._shortfalls(plan.hardware)
            yield from too_few_cores(plan.hardware, plan.world_size)

    def expecting(self, job: Job) -> AbstractContextManager[object]:
        if self._external() or job.dry_run or not _is_to_train(job):
            return nullcontext()
        gpus = standby.likely_gpus()
        ranks = (gpus or 1) if self.devices == "auto" else self.devices
        # Each takes some hundreds of MB, so don't start more than the machine is made for.
        fits = ranks <= (gpus or Hardware.host_cores())
        return processes.start_early(job, ranks) if fits else nullcontext()

    def launch(self, job: Job) -> int:
        if external := self._external():
            return external.launch(job)
        if job.dry_run:
            log.info(f"Would run {job.plan.world_size} × {shlex.join(job.command('train'))}")
            return 0

        def start(command: Sequence[str], environment: Mapping[str, str]) -> Outcome:
            return run_ranks(command, job.plan.world_size, environment, job)

        return run_stages(job, start, self.restarts)

    def examine(self, examination: Examination) -> int:
        if external := self._external():
            return external.examine(examination)
        hardware = Hardware.detect()
        if found := [str(finding) for finding in self._shortfalls(hardware)]:
            raise Refused("\n".join(found))
        # One process on a CPU would have nobody to talk to.
        ranks = 2 if (self.devices, hardware.kind) == ("auto", "cpu") else self.shape(hardware)[1]
        return examination.run(lambda command, env: run_ranks(command, ranks, env).status)

    def _external(self) -> External | None:
        if platforms.detect() is None:
            return None
        return External(
            devices=self.devices, nodes=self.nodes, restarts=self.restarts, env=self.env
        )

    def _shortfalls(self, hardware: Hardware) -> Iterator[Finding]:
        nodes, devices = self.shape(hardware)
        if nodes > 1:
            message = "the local launcher has only this machine."
            fix = f"launcher=slurm launcher.nodes={nodes}"
            yield Finding("error", "launcher.nodes", message, fix)
        listed = self.env.get("CUDA_VISIBLE_DEVICES")
        count = len(listed.split(",")) if listed else hardware.count
        if hardware.kind == "cuda" and devices > count:
            owner = "launcher.env lists" if listed else "this machine has"
            message = f"{devices} are asked for, but {owner} {count} GPU(s)."
            yield Finding("error", "launcher.devices", message, f"launcher.devices={count}")


def _is_to_train(job: Job) -> bool:
    try:
        return "train" in job.remaining_stages()
    except Refused:  # Its status is damaged, and the check that repairs it is yet to come.
        return False
