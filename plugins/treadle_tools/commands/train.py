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
from treadle_tools.starting.imports import collecting_seldom

if TYPE_CHECKING:
    from treadle import Codec
    from treadle.job.job import Job
    from treadle_tools.chains.resolved import ResolvedChain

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
    """Check a recipe or a chain, prepare its data, and train or resume."""
    with signals.interrupting(), collecting_seldom():
        from treadle.job.job import Job
        from treadle_tools.api.train import launch
        from treadle_tools.chains.resolved import ResolvedChain, resolve

        found = resolve(recipe, overrides or ())
        if isinstance(found, ResolvedChain):
            raise typer.Exit(_train_chain(found, recipe, locked, dry_run))
        job = Job(found, dry_run=dry_run)
        if locked:
            from treadle_tools.provenance import lock

            lock.enforce(job, recipe)
        status = launch(job)
    if status == 0 and job.is_main and not dry_run and job.folder.state() == "done":
        _print_ending(job, recipe)
    raise typer.Exit(status)


def _train_chain(chain: ResolvedChain, recipe: str, locked: bool, dry_run: bool) -> int:
    from treadle_tools.chains import running
    from treadle_tools.chains.locking import ChainLock
    from treadle_tools.provenance import lock

    if locked:
        lock.enforce(ChainLock(chain), recipe)
    status = running.launch(chain, dry_run)
    if status == 0 and not dry_run and all(link.is_done for link in chain.links.values()):
        _print_results(chain)
    return status


def _print_results(chain: ResolvedChain) -> None:
    from treadle.plan.plan import Plan
    from treadle.store.folder import RunFolder
    from treadle_tools.chains.comparison import TABLE
    from treadle_tools.reports.tables import shown_path

    for link in chain.links.values():
        if (table := link.result / TABLE).is_file():
            print(table.read_text(encoding="utf-8"))
    places = {name: shown_path(chain.folder / name) for name in chain.links}
    print("Finished. Each step's result is in:", *(f"  {p}" for p in places.values()), sep="\n")
    last = chain.runs[-1]
    idea = "chat" if _can_chat(Plan.open(RunFolder(last.folder)).codec) else "report"
    print(f"Next, try:\n  {shlex.join(['treadle', idea, places[last.name]])}")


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
