"""`treadle train`, `prepare` and `show`."""

from __future__ import annotations

import dataclasses
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.arguments import (
    OVERRIDES_FOLLOW,
    JsonOption,
    LockedOption,
    OverridesArgument,
    RecipeArgument,
    print_json,
)
from treadle.console import log
from treadle.loop import signals

if TYPE_CHECKING:
    from treadle.job import Job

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
        from treadle.api import launch

        job = _job(recipe, overrides, locked, dry_run)
        status = launch(job)
    if status == 0 and job.is_main and not dry_run and job.folder.state() == "done":
        _print_ending(job, recipe)
    raise typer.Exit(status)


def _job(recipe: str, overrides: list[str] | None, locked: bool, dry_run: bool = False) -> Job:
    from treadle.config.resolved import Config
    from treadle.job import Job

    job = Job(Config.resolve(recipe, overrides or ()), dry_run=dry_run)
    if locked:
        from treadle.provenance import lock

        lock.enforce(job, recipe)
    return job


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


@app.command(context_settings=OVERRIDES_FOLLOW)
def prepare(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do only share I of N, counted from 0.")
    ] = None,
    locked: LockedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Fit the tokenizer and encode the data into the cache."""
    with signals.interrupting():
        from treadle.stages import parse_shard

        share = parse_shard(shard) if shard is not None else None
        job = _job(recipe, overrides, locked)
        job.check(slots=("data", "tokenizer"))
        job.prepare_data(share)
    assert job.plan.prepared is not None
    stores = job.plan.prepared.stores
    if share is not None:
        log.info(f"Share {shard} is done. Once all are, `prepare` or `train` joins them.")
    if as_json:
        print_json({"stores": [dataclasses.asdict(store) for store in stores]})
        return
    for split in dict.fromkeys(store.split for store in stores):
        own = [store for store in stores if store.split == split]
        documents, tokens = sum(s.documents for s in own), sum(s.tokens for s in own)
        place = os.path.commonpath([store.path for store in own])
        print(f"{split}: {documents:,} documents, {tokens:,} tokens, in {place}")


@app.command(context_settings=OVERRIDES_FOLLOW)
def show(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe, or a run folder.")],
    overrides: OverridesArgument = None,
    as_json: JsonOption = False,
) -> None:
    """Print the resolved config, with every default. For a run folder, this executes nothing."""
    from treadle.config.resolved import Config
    from treadle.errors import Refused

    if not (Path(recipe) / "config.yaml").exists():
        config = Config.resolve(recipe, overrides or ())
    elif overrides:
        raise Refused("A run folder is shown as it is. Give overrides with a recipe.")
    else:
        config = Config.read(Path(recipe))
    if as_json:
        print_json(config.to_dict())
    else:
        print(config.to_yaml(), end="")
