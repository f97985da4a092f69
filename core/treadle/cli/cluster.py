"""`treadle check`, `doctor`, `logs` and `cancel`."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Annotated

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
    """Print a run's log, and follow it while the run is queued or running."""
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
def cancel(run: RunArgument) -> None:
    """Have a run save and stop, and take it out of the queue. `treadle train` resumes it."""
    from treadle.runs import scheduled
    from treadle.runs.lease import Lease

    folder = run_folder(run)
    if not scheduled.cancel(folder):
        print(f"Nothing to cancel: the run's state is {scheduled.state_of(folder)}.")
        return
    log.info("Waiting for the run to save and stop.")
    deadline = time.monotonic() + _CANCEL_SECONDS
    while (state := scheduled.state_of(folder)) in scheduled.ACTIVE or (
        Lease.newest(folder.path).is_live()
    ):
        if time.monotonic() > deadline:
            raise Failed(f"The run has been told to stop, and hasn't after {_CANCEL_SECONDS} s.")
        time.sleep(1)
    print(f"State: {state}. {folder.status().get('message', '')}".rstrip())
