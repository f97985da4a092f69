"""Takes a chain through its steps on this machine, or hands them all to a scheduler."""

from __future__ import annotations

import gc
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from treadle.config import registry
from treadle.config.resolved import Config
from treadle.console import log
from treadle.contracts.launcher import Launcher
from treadle.errors import Refused, TreadleError
from treadle.job.job import Job
from treadle.store.folder import RunFolder
from treadle_tools import scheduled
from treadle_tools.chains import work
from treadle_tools.chains.links import Link, RunLink, WorkLink
from treadle_tools.chains.record import read_record, write_record
from treadle_tools.chains.rehearsal import Rehearsal, refuse_outdated
from treadle_tools.chains.resolved import ResolvedChain
from treadle_tools.chains.routing import in_step
from treadle_tools.chains.steps import Evaluate


@runtime_checkable
class Scheduler(Protocol):
    """A launcher that can queue a step behind another. Both return the ids to wait for."""

    def submit_run(self, job: Job, after: Sequence[str]) -> list[str]: ...

    def submit_command(
        self,
        arguments: Sequence[str],
        *,
        folder: Path,
        runs: Sequence[Config],
        paths: Sequence[Path],
        needs_gpu: bool,
        after: Sequence[str],
        dry_run: bool,
    ) -> list[str]: ...


def launch(chain: ResolvedChain, dry_run: bool = False) -> int:
    """Check every step, then do or submit those that remain. Returns the exit status."""
    launcher: Launcher = chain.runs[0].config.build("launcher")
    if launcher.replica() is not None:
        raise Refused(
            "launcher: several copies of this command have been started, and a chain can't run so. "
            "Start one, with launcher=slurm for several nodes."
        )
    if launcher.submits and not isinstance(launcher, Scheduler):
        raise Refused(f"launcher: {type(launcher).__name__} can't queue the steps of a chain.")
    rehearsal = Rehearsal(chain).run()
    rehearsal.refuse_errors()
    if launcher.submits:
        _warn_of_later_steps(rehearsal)
        _submit(chain, dry_run)
        return 0
    remaining = [link for link in chain.links.values() if not link.is_done]
    if len(remaining) > 1 and not dry_run:
        log.info("Preparing the data and the models of every step, so that mistakes show now.")
        rehearsal = Rehearsal(chain, prepares=True, downloads=True).run()
        rehearsal.refuse_errors()
    _warn_of_later_steps(rehearsal)
    if dry_run:
        for link in remaining:
            log.info(f"Would do the step {link.name} in {link.folder}")
        return 0
    write_record(chain)
    return _run_here(chain)


def _warn_of_later_steps(rehearsal: Rehearsal) -> None:
    """A step that can begin now gives its own warnings in a moment."""
    for finding in rehearsal.findings:
        link = rehearsal.chain.links[finding.key.partition(".")[0]]
        if finding.level == "warning" and not link.is_ready:
            log.warning(str(finding))


def _run_here(chain: ResolvedChain) -> int:
    for number, (name, link) in enumerate(chain.links.items(), 1):
        log.info(f"Step {number} of {len(chain.links)}: {name}{' (done)' if link.is_done else ''}")
        kept = f"The step {name} did not finish. The same command goes on from there."
        try:
            with in_step(name):
                status = _do(link)
        except TreadleError:
            log.info(kept)
            raise
        if status or not link.is_done:  # A run that was asked to stop may end with status 0.
            log.info(kept)
            return status
    return 0


def _do(link: Link) -> int:
    if isinstance(link, RunLink):
        refuse_outdated(link)
        job = Job(link.config)
        if link.is_done:
            job.prepare_data()  # As for any finished run, data that has changed is refused.
            assert job.plan.prepared is not None
            job.fingerprints = {"data": job.plan.prepared.fingerprint}
            if isinstance(link.start, WorkLink) and job.plan.codec:
                job.fingerprints["weights"] = job.plan.model.prepare(job.plan.codec) or ""
            job.check_folder()
            return 0
        with (launcher := job.plan.launcher).expecting(job):
            job.check()
            return launcher.launch(job)
    if not link.is_done:
        link.order.write()
        link.order.carry_out()
        if isinstance(link.step, Evaluate):
            _free_the_gpu()
    return 0


def _free_the_gpu() -> None:
    """For the ranks of a later step."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def _submit(chain: ResolvedChain, dry_run: bool) -> None:
    """Each step waits for the one before it. If one is refused, none that was just queued stays."""
    write_record(chain)
    after: list[str] = []
    scheduler = chain.runs[0].config.build("launcher")
    was_queued = {n for n, link in chain.links.items() if _is_queued(type(scheduler), link)}
    for name, link in chain.links.items():
        if isinstance(link, RunLink):  # The other steps take the settings of the run before them.
            scheduler = link.config.build("launcher")
        log.info(f"Step {name}{' (done)' if link.is_done else ''}")
        if link.is_done:
            continue
        try:
            with in_step(name):
                after = _submit_step(chain, link, scheduler, after, dry_run) or after
        except BaseException:
            for other in reversed([*chain.links.values()]):
                if other.name not in was_queued and not dry_run:
                    type(scheduler).cancel(_scheduled_in(other.folder))
            raise
    if after:
        log.info(f"To stop the whole chain: treadle cancel {shlex.quote(str(chain.folder))}")


def _submit_step(
    chain: ResolvedChain, link: Link, scheduler: Scheduler, after: list[str], dry_run: bool
) -> list[str]:
    if isinstance(link, RunLink):
        job = Job(link.config, dry_run=dry_run)
        if link.is_ready:
            job.check()
        return scheduler.submit_run(job, after)
    link.order.write()
    return scheduler.submit_command(
        ["-P", "-m", work.__name__, str(link.folder)],
        folder=_scheduled_in(link.folder).path,
        runs=[run.config for run in chain.runs],
        paths=[chain.folder, *link.order.files],
        needs_gpu=isinstance(link.step, Evaluate),
        after=after,
        dry_run=dry_run,
    )


def _is_queued(launcher: type[Launcher], link: Link) -> bool:
    return launcher.state(_scheduled_in(link.folder)) in scheduled.ACTIVE


def _scheduled_in(step: Path) -> RunFolder:
    """Where a launcher keeps its record of a step's jobs."""
    return RunFolder(step / "job" if (step / "step.json").exists() else step)


def cancel(folder: Path) -> list[RunFolder]:
    """Stop a chain's merges, evaluations and exports. Returns its runs, the last first."""
    record = read_record(folder)
    steps = [folder / str(name) for name in reversed(record.get("steps", {}).values())]
    for step in steps:
        if (step / "step.json").exists():
            if record["launcher"]:
                registry.find("launcher", record["launcher"]).load().cancel(_scheduled_in(step))
            if not (step / "job").exists():
                scheduled.cancel(RunFolder(step))
    return [run for step in steps if (run := RunFolder(step)).exists()]
