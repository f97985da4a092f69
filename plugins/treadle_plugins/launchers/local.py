"""Runs a job on this machine."""

import contextlib
import logging
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from treadle import Finding, Job, Launcher, Plan
from treadle_plugins.launchers.processes import Outcome, run_ranks

log = logging.getLogger("treadle")


@dataclass(kw_only=True)
class Local(Launcher):
    """Prepares the data, then starts one process for each device of this machine."""

    def check(self, plan: Plan) -> Iterator[Finding]:
        hardware, (nodes, devices) = plan.hardware, plan.shape
        if plan.assumed_hardware is not None:
            return
        if nodes > 1:
            message = "the local launcher has only this machine."
            yield Finding("error", "launcher.nodes", message, "launcher=slurm")
        if hardware.kind == "cuda" and devices > hardware.count:
            message = f"{devices} are asked for, but this machine has {hardware.count} GPU(s)."
            yield Finding(
                "error", "launcher.devices", message, f"launcher.devices={hardware.count}"
            )

    def launch(self, job: Job) -> int:
        if job.dry_run:
            log.info(f"Would run {job.plan.world_size} × {shlex.join(job.command('train'))}")
            return 0
        job.refuse_if_running()
        job.prepare()
        if not job.remaining_stages():
            if "train" in job.config.run.stages:
                log.info("This run is already finished, so there is nothing to do.")
            return 0
        with job.hold():
            job.record()
            for stage in job.remaining_stages():
                if stage == "train":
                    status = self._train(job)
                else:
                    status = run_ranks(job.command(stage), 1, job.environment()).status
                if status:
                    return status
        return 0

    def _train(self, job: Job) -> int:
        for attempt in range(self.restarts + 1):
            if attempt:
                log.info(f"Restarting ({attempt} of {self.restarts}).")
                job.record()
            outcome = run_ranks(job.command("train"), job.plan.world_size, job.environment())
            if outcome.status in (1, 2):
                _report(job, outcome)
            if not outcome.crashed:
                break
        return outcome.status


def _report(job: Job, outcome: Outcome) -> None:
    """Print the error that began the failure last, after any that followed from it."""
    errors = job.rank_errors()
    if outcome.killed:
        rank, name = outcome.killed
        hint = " The system does that when it runs out of memory." if name == "SIGKILL" else ""
        message = f"rank {rank} was killed by {name}.{hint}"
    elif errors:
        for error in errors[1:]:
            if error.hang:
                log.info(f"rank {error.rank}: {error.text}")
        message = f"rank {errors[0].rank}: " * (job.plan.world_size > 1) + errors[0].text
    else:
        message = f"Training failed. See {job.folder.logs}"
    log.error(message)
    with contextlib.suppress(OSError):
        job.mark_failed(message.splitlines()[-1])
