"""Runs a job in processes that something else has started."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from treadle import Finding, Hardware, Job, Launcher, Plan, Refused
from treadle_plugins.launchers import platforms
from treadle_plugins.launchers.attempts import Start, run_stages
from treadle_plugins.launchers.copies import Copy
from treadle_plugins.launchers.platforms import Placement

if TYPE_CHECKING:
    from treadle import Examination

log = logging.getLogger("treadle")


@dataclass(kw_only=True)
class External(Launcher):
    """For the copies of `treadle train` that torchrun, srun, mpirun or a platform has started.

    `local` hands over to it there. `nodes` and `devices` come from the environment, and if given
    must agree with it. The copies must share the run folder and the cache.
    """

    patience: Annotated[float, Field(gt=0)] | None = None
    """Seconds to wait for all copies to start: by default 60 under torchrun, 300 under srun and
    mpirun, and 900 elsewhere. Preparing the data has no time limit."""

    def replica(self) -> int | None:
        return place.index if (place := platforms.detect()) else None

    def shape(self, hardware: Hardware) -> tuple[int, int]:
        if (place := platforms.detect()) is None:
            return super().shape(hardware)
        return place.nodes, place.per_node * (place.ranks or super().shape(hardware)[1])

    def check(self, plan: Plan) -> Iterator[Finding]:
        if place := platforms.detect():
            yield from self._mismatches(place, plan.hardware)
        if plan.hardware.origin == "detected":
            # srun and mpirun bind each copy to cores of its own.
            copies = place.per_node if place and place.platform in ("srun", "mpirun") else 1
            yield from too_few_cores(plan.hardware, plan.shape[1] // copies)

    def launch(self, job: Job) -> int:
        return self.run(job)

    def run(self, job: Job, stages: Collection[str] | None = None) -> int:
        """Take this copy's part in `stages`, or in all that remain."""
        place = self._place()

        def lead(start: Start) -> int:
            self._refuse_mismatches(place, job.plan.hardware)
            job.check()
            if job.dry_run:
                log.info(f"Would run {job.plan.world_size} rank(s) under {place.platform}.")
                return 0
            return run_stages(job, start, self.restarts, stages)

        job.check_folder()
        ranks = place.ranks or (job.plan.hardware.count if self.devices == "auto" else self.devices)
        return Copy(
            place=place,
            ranks=ranks,
            folder=job.folder.path,
            cache=job.config.cache,
            settings=job.config.identity,
            job=job,
        ).run(lead)

    def examine(self, examination: Examination) -> int:
        place, hardware = self._place(), Hardware.detect()

        def lead(start: Start) -> int:
            self._refuse_mismatches(place, hardware)
            return examination.run(lambda command, environment: start(command, environment).status)

        ranks = place.ranks or super().shape(hardware)[1]
        folder, cache = examination.folder, examination.cache
        return Copy(place=place, ranks=ranks, folder=folder, cache=cache, settings={}).run(lead)

    def _place(self) -> Placement:
        """A process that nothing has numbered is the only copy."""
        place = platforms.detect() or Placement(platform="the environment", index=0, count=1)
        return dataclasses.replace(place, patience=self.patience or place.patience)

    def _refuse_mismatches(self, place: Placement, hardware: Hardware) -> None:
        if found := [str(finding) for finding in self._mismatches(place, hardware)]:
            raise Refused("\n".join(found))

    def _mismatches(self, place: Placement, hardware: Hardware) -> Iterator[Finding]:
        nodes, devices = place.nodes, self.shape(hardware)[1]
        if self.nodes not in (1, nodes):
            message = f"{self.nodes} are asked for, but {place.platform} has started {nodes}."
            yield Finding("error", "launcher.nodes", message, f"launcher.nodes={nodes}")
        if self.devices not in ("auto", devices):
            message = f"{self.devices} are asked for, but {place.platform} gives a node {devices}."
            yield Finding("error", "launcher.devices", message, "launcher.devices=auto")
        elif hardware.kind == "cuda" and devices > hardware.count:
            message = (
                f"a node has {devices} ranks, but they see {hardware.count} GPU(s). Start fewer, "
                "or let each see all of the node's (srun: --gpus-per-node, not --gpus-per-task)."
            )
            yield Finding("error", "launcher.devices", message)


def too_few_cores(hardware: Hardware, ranks: int) -> Iterator[Finding]:
    """Warns if `ranks` that share this process's cores are kept from cores that the node has."""
    # On a GPU, one core gives it work, and NCCL's threads and the data feed need another.
    wanted, cores = ranks * (2 if hardware.kind == "cuda" else 1), Hardware.host_cores()
    if cores < min(wanted, os.cpu_count() or 1):
        message = (
            f"{ranks} rank(s) may use only {cores} of this node's {os.cpu_count()} CPU cores, "
            f"which slows them. Give them at least {wanted}: with Slurm by --cpus-per-task, with "
            "mpirun by --bind-to none, and in a container by its CPU limit."
        )
        yield Finding("warning", "launcher", message)
