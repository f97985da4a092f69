"""`treadle check`, `doctor`, `logs` and `cancel`."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.arguments import (
    JsonOption,
    LockedOption,
    OverridesArgument,
    RecipeArgument,
    RunArgument,
    print_json,
    run_folder,
)
from treadle.console import log
from treadle.errors import Failed, Refused

if TYPE_CHECKING:
    from treadle.runs.folder import RunFolder

app = typer.Typer()

_CANCEL_SECONDS = 120


@app.command()
def check(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Plan for GPUs that aren't here, such as h100-80gb."),
    ] = None,
    prepare: Annotated[
        bool, typer.Option("--prepare", help="Prepare the data first, for exact counts.")
    ] = False,
    locked: LockedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Print a recipe's plan and its mistakes. This takes seconds and needs no GPU."""
    from treadle.config.resolved import Config
    from treadle.contracts.component import Finding
    from treadle.hardware import Hardware
    from treadle.job import Job
    from treadle.preflight import checks, summary

    job = Job(
        Config.resolve(recipe, overrides or ()), hardware=Hardware.named(gpu) if gpu else None
    )
    if locked:
        from treadle.provenance import lock

        lock.enforce(job, recipe)
    if prepare:
        job.check(slots=("data", "tokenizer"))
        job.prepare_data()
    plan, findings = checks.survey(job.plan)
    try:
        job.check_folder()
    except Refused as error:
        findings.append(Finding("error", "run.dir", str(error).removeprefix("run.dir: ")))
    facts = summary.summarize(plan) if plan else None
    levels = [finding.level for finding in findings]
    if as_json:
        print_json({"plan": facts, "findings": [dataclasses.asdict(each) for each in findings]})
    else:
        if facts:
            print(*summary.lines(facts), sep="\n", end="\n\n")
        for level in ("note", "warning", "error"):
            for finding in findings:
                if finding.level == level:
                    print(f"{level}: {finding}")
        print(f"{levels.count('error')} error(s), {levels.count('warning')} warning(s).")
    raise typer.Exit(2 if "error" in levels else 0)


@app.command()
def doctor(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [OVERRIDE]...",
            help="The launcher to go through, and its settings, such as launcher.nodes=2.",
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds for each collective.")] = 60,
    as_json: JsonOption = False,
    into: Annotated[Path | None, typer.Option(hidden=True)] = None,
    cache: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Test this machine, or an allocation, with real collectives, and try known remedies."""
    from treadle.config.recipe import Recipe
    from treadle.config.resolved import Config
    from treadle.doctor import report
    from treadle.doctor.examination import Examination
    from treadle.loop import signals

    given = list(arguments or ())
    named = given and "=" not in given[0] and not given[0].startswith("~")
    config = Config.resolve(given.pop(0) if named else Recipe(), given)
    launcher, root = config.build("launcher"), Path(config.tree["run"]["root"])
    examination = Examination(
        folder=into or root / ".doctor",
        cache=cache or config.cache,
        environment=launcher.env,
        seconds=timeout,
    )
    made = [folder for folder in (examination.folder, root) if not folder.exists()]
    try:
        with signals.interrupting():
            status = launcher.examine(examination)
    finally:
        for folder in made:
            with contextlib.suppress(OSError):
                folder.rmdir()
    if examination.report and into:
        examination.save()
    elif examination.report and as_json:
        print_json(examination.report)
    elif examination.report:
        print(*report.lines(examination.report), sep="\n")
    raise typer.Exit(status)


@app.command()
def logs(
    run: RunArgument,
    rank: Annotated[int | None, typer.Option(min=0, help="Show this rank's own log.")] = None,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, help="Earlier lines of each file. 0 is all.")
    ] = 100,
    follow: Annotated[bool, typer.Option(help="Go on until the run has ended.")] = True,
) -> None:
    """Print a run's log, and follow it while the run is queued or running.

    The last line gives the run's state. The exit status is 0 even if the run has failed.
    """
    from treadle.runs import scheduled
    from treadle.runs.following import Follower

    folder, follower = run_folder(run), Follower(lines or None)
    state, asked_at = "", -float("inf")
    while True:
        if time.monotonic() - asked_at > 5:  # A scheduler serves many people.
            asked_at, before = time.monotonic(), state
            try:
                state = scheduled.state_of(folder)
            except Failed as error:
                log.warning(str(error))
            if state == "queued" != before:
                log.info("The run is waiting in the queue.")
        files = scheduled.logs_of(folder) if rank is None else [folder.log(rank)]
        for text in follower.news(files):
            print(text, end="", flush=True)
        if not (follow and state in (*scheduled.ACTIVE, "")):
            break
        time.sleep(0.5)
    if rank is not None and not files[0].exists():
        raise Refused(f"--rank: rank {rank} has no log in {folder.logs}.")
    log.info(f"State: {state or 'unknown'}. {folder.status().get('message', '')}".rstrip())


@app.command()
def cancel(
    paths: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or sweeps.")],
) -> None:
    """Have runs save and stop, and take them out of the queue. The same command resumes them."""
    from treadle.reports.summary import runs_in
    from treadle.runs import scheduled
    from treadle.runs.folder import RunFolder

    sweeps = [RunFolder(path.absolute()) for path in paths if (path / "sweep.json").exists()]
    runs = [run_folder(path) for path in paths if RunFolder(path.absolute()) not in sweeps]
    _stop(sweeps)  # First, so that they start no more trials.
    runs += [RunFolder(path) for sweep in sweeps for path in runs_in(sweep.path)]
    stopped = _stop(runs)
    for folder in runs:
        name, state = f"{folder.path.name}: " * (len(runs) > 1), scheduled.state_of(folder)
        if folder in stopped or sweeps:
            print(f"{name}State: {state}. {folder.status().get('message', '')}".rstrip())
        else:
            print(f"{name}Nothing to cancel: the run's state is {state}.")


def _stop(folders: list[RunFolder]) -> list[RunFolder]:
    """Returns those that were under way, once they have ended."""
    from treadle.runs import scheduled

    deadline = time.monotonic() + _CANCEL_SECONDS
    if told := [folder for folder in folders if scheduled.cancel(folder)]:
        log.info("Saving, then stopping.")
    for folder in told:
        while scheduled.state_of(folder) in scheduled.ACTIVE or folder.is_held():
            if time.monotonic() > deadline:
                raise Failed(f"{folder.path} was told to stop {_CANCEL_SECONDS} s ago, and hasn't.")
            time.sleep(1)
    return told
