"""`treadle train`."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.ranks import signals
from treadle_tools.commands.arguments import (
    OVERRIDES_FOLLOW,
    LockedOption,
    OverridesArgument,
    RecipeArgument,
    job_of,
)

if TYPE_CHECKING:
    from treadle import Codec
    from treadle.job.job import Job

app = typer.Typer()


@app.command(context_settings=OVERRIDES_FOLLOW)
def train(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and write any job scripts, but start nothing.")
    ] = False,
    locked: LockedOption = False,
) -> None:
    """Check a recipe, prepare its data, and train or resume."""
    with signals.interrupting():
        from treadle_tools.api.train import launch

        job = job_of(recipe, overrides, locked, dry_run)
        status = launch(job)
    if status == 0 and job.is_main and not dry_run and job.folder.state() == "done":
        _print_ending(job, recipe)
    raise typer.Exit(status)


def _can_chat(codec: Codec | None) -> bool:
    from treadle import Refused, tools

    try:
        tools.load("prompter")(codec)
    except Refused:
        return False
    return True


def _print_ending(job: Job, recipe: str) -> None:
    from treadle_tools.reports.tables import shown_path

    shown = shown_path(job.folder.path)
    first = last = None
    for row in job.folder.iter_metrics("val/loss"):
        first, last = first or row, row
    summary, got_worse = "", False
    if first and last:
        summary = f", validation loss {first['val/loss']:.3f} → {last['val/loss']:.3f}"
        got_worse = last["val/loss"] > first["val/loss"]
    print(f"Finished: {job.folder.status()['step']:,} steps{summary}.\nThe run is in {shown}")
    program = "treadle" if Path(sys.argv[0]).name == "__main__.py" else sys.argv[0]
    if os.path.dirname(program) in os.environ.get("PATH", "").split(os.pathsep):  # noqa: PTH120
        program = "treadle"
    ideas = [["generate", shown, "--prompt", "The"]] if job.plan.objective.causal else []
    if ideas and _can_chat(job.plan.codec):
        ideas = [["chat", shown]]
    ideas += [["report", shown]]
    if job.plan.model.exports and "export" not in job.config.run.stages:
        ideas += [["export", shown, "exported"]]
    if got_worse:
        print("The loss went up. The usual causes: a learning rate too high, or too little data.")
        replaced = ("run.dir=", "optimizer.lr=")
        kept = [line for line in job.config.source.overrides if not line.startswith(replaced)]
        ideas += [["train", recipe, *kept, f"optimizer.lr={job.plan.optimizer.lr / 4:g}"]]
    print("Next, try:", *(f"  {shlex.join([program, *idea])}" for idea in ideas), sep="\n")
