"""Takes a job through its stages, restarts its ranks, and says why they failed."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from treadle import Job
from treadle_plugins.launchers.processes import Outcome, describe_failure, run_ranks

log = logging.getLogger("treadle")

Start: TypeAlias = Callable[[Sequence[str], Mapping[str, str]], Outcome]
"""Runs a command as every rank of the run, with additions to the environment."""


def run_stages(job: Job, start: Start, restarts: int, only: Collection[str] | None = None) -> int:
    """Prepare, then run the stages that remain, or those of them in `only`."""
    job.refuse_if_running()
    job.prepare()
    if not job.remaining_stages():
        if "train" in job.config.run.stages:
            log.info("This run is already finished, so there is nothing to do.")
        return 0
    with job.hold():
        job.record()
        for stage in job.remaining_stages():
            if only is None or stage in only:
                status = _train(job, start, restarts) if stage == "train" else run_alone(job, stage)
                if status:
                    return status
    return 0


def run_alone(job: Job, stage: str) -> int:
    """Run a stage that is one process. The caller holds the run."""
    if status := run_ranks(job.command(stage), 1, job.environment()).status:
        message = f"The {stage} stage ended with status {status}."
        log.error(f"{message} The same command tries it again, and repeats no finished stage.")
        job.mark_failed(message)
    return status


def would_fail_again(job: Job) -> bool:
    """Whether the ranks gave up for a reason of their own, such as a loss that isn't finite."""
    errors = job.rank_errors()
    return bool(errors) and errors[0].final and not _data_is_gone(job)


def _data_is_gone(job: Job) -> bool:
    """Whether token stores have been deleted from the cache since they were prepared."""
    prepared = job.plan.prepared
    return prepared is not None and not all(Path(s.path).exists() for s in prepared.stores)


def _train(job: Job, start: Start, restarts: int) -> int:
    remedies: dict[str, str] = {}
    restarted = 0
    while True:
        outcome = start(job.command("train"), job.environment() | remedies)
        if not outcome.failed or job.is_replaced:
            return outcome.status
        if _data_is_gone(job):  # The ranks took it for bad input, but preparing again mends it.
            outcome = dataclasses.replace(outcome, status=1)
        _report(job, outcome)
        # The survivors of a rank that was killed log what looks like a faulty network.
        explained = would_fail_again(job) or (outcome.killed and outcome.killed[1] == "SIGKILL")
        if found := None if explained else job.diagnose():
            log.info(str(found))
        if not outcome.crashed:
            return outcome.status
        settings = {**job.plan.launcher.env, **remedies}
        if found and found.harmless and not found.remedy.items() <= settings.items():
            remedies |= found.remedy
            shown = " ".join(f"{name}={value}" for name, value in found.remedy.items())
            log.warning(f"Restarting once with {shown}.")
        elif restarted < restarts and not would_fail_again(job):
            restarted += 1
            log.info(f"Restarting ({restarted} of {restarts}).")
            if _data_is_gone(job):
                job.prepare()
        else:
            return outcome.status
        job.record()


def _report(job: Job, outcome: Outcome) -> None:
    """Print the error that began the failure last, after any that followed from it."""
    *context, cause = describe_failure(job, outcome)
    for text in context:
        log.info(text)
    log.error(cause)
    job.mark_failed(cause.splitlines()[-1])
