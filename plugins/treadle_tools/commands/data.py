"""`treadle data`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from treadle.console import log
from treadle.errors import Refused
from treadle.ranks import signals
from treadle_tools.commands.arguments import (
    OVERRIDES_FOLLOW,
    JsonOption,
    OverridesArgument,
    RecipeArgument,
    job_of,
    print_json,
)

_SAMPLES = 4

app = typer.Typer()


@app.command(context_settings=OVERRIDES_FOLLOW)
def data(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Show this step's samples, counted from 1.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="How many of the step's samples to show.")
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Measure only these sources of a blend.")
    ] = None,
    tokens: Annotated[
        int, typer.Option(metavar="N", min=1024, help="Decode at most about so many tokens.")
    ] = 12_000_000,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PAGE", help="Write an HTML page too.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what the model will see: sizes, repeats, overlap, what filters removed, and samples.

    The data is prepared first, if the cache lacks it.
    """
    if output and (output.is_dir() or not output.absolute().parent.is_dir()):
        raise Refused(f"--output: {output} must be a file in a folder that exists.")
    with signals.interrupting():
        from treadle_tools.inspecting import page, steps, terminal
        from treadle_tools.inspecting.survey import survey

        job = job_of(recipe, overrides, locked=False)
        steps.refuse_unclear_steps(job.plan)
        job.check(slots=("data", "tokenizer"))
        job.prepare_data()
        steps.refuse_unclear_steps(job.plan)  # Some findings need the tokens.
        job.check(slots=("data", "tokenizer"))
        decoded = steps.step_samples(job.plan, step, _SAMPLES if samples is None else samples)
        if decoded and step is not None and not (output or as_json or source):
            terminal.print_step(decoded)
            return
        found = survey(job.plan, tokens, source) | {
            "phases": steps.phases(job.plan),
            "step": decoded,
        }
    if output:
        page.write_page(output, f"The data of {job.config.source.name}", found)
    if as_json:
        print_json(found)
    else:
        terminal.print_survey(found)
        if decoded:
            print()
            terminal.print_step(decoded, is_preview=step is None and samples is None)
    if output:
        log.info(f"Wrote {output}")
