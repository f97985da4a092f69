"""`treadle check`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.errors import Refused
from treadle_tools.commands.arguments import (
    JsonOption,
    LockedOption,
    OverridesArgument,
    RecipeArgument,
    print_json,
)

if TYPE_CHECKING:
    pass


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
    from treadle.contracts.hardware import Hardware
    from treadle.job.job import Job
    from treadle_tools.preflight import checks, summary

    job = Job(
        Config.resolve(recipe, overrides or ()), hardware=Hardware.named(gpu) if gpu else None
    )
    if locked:
        from treadle_tools.provenance import lock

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
