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
)

if TYPE_CHECKING:
    from treadle.job.job import Job
from treadle_tools.commands.arguments import job_of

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
        from treadle.job.api import launch

        job = job_of(recipe, overrides, locked, dry_run)
        status = launch(job)
    if status == 0 and job.is_main and not dry_run and job.folder.state() == "done":
        _print_ending(job, recipe)
    raise typer.Exit(status)


def _print_ending(job: Job, recipe: str) -> None:
    path = job.folder.path
    shown = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    losses = [row["val/loss"] for row in job.folder.metrics() if "val/loss" in row]
    summary = f", validation loss {losses[0]:.3f} → {losses[-1]:.3f}" if losses else ""
    print(f"Finished: {job.folder.status()['step']:,} steps{summary}.\nThe run is in {shown}")
    program = "treadle" if Path(sys.argv[0]).name == "__main__.py" else sys.argv[0]
    if os.path.dirname(program) in os.environ.get("PATH", "").split(os.pathsep):  # noqa: PTH120
        program = "treadle"
    kept = [
        o for o in job.config.source.overrides if not o.startswith(("run.dir=", "optimizer.lr="))
    ]
    ideas = [["generate", shown, "--prompt", "The"]] if job.plan.objective.causal else []
    ideas += [["report", shown]]
    if job.plan.model.exports and "export" not in job.config.run.stages:
        ideas += [["export", shown, "exported"]]
    ideas += [["train", recipe, *kept, f"optimizer.lr={job.plan.optimizer.lr * 2:g}"]]
    print("Next, try:", *(f"  {shlex.join([program, *idea])}" for idea in ideas), sep="\n")
