"""Arguments and output that commands share."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from treadle.errors import Refused

if TYPE_CHECKING:
    from treadle.job.job import Job
    from treadle.store.folder import RunFolder

OVERRIDES_FOLLOW = {"ignore_unknown_options": True}
"""So that `--steps=3` is answered with the key that was meant."""

RecipeArgument: TypeAlias = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A recipe file, or a name such as quickstart.")
]
OverridesArgument: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OVERRIDE]...", help="Such as optimizer.lr=1e-3 or model=gpt."),
]
RunArgument: TypeAlias = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
ModelArgument: TypeAlias = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A run or its remote, an export, or a Hugging Face folder or name."
    ),
]
LockedOption: TypeAlias = Annotated[
    bool, typer.Option("--locked", help="Refuse unless all matches the recipe's lock file.")
]
JsonOption: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]
CheckpointOption: TypeAlias = Annotated[
    str,
    typer.Option(
        "--checkpoint",
        metavar="last|best|start|STEP",
        help="Which weights. start is the model before training.",
    ),
]


def job_of(recipe: str, overrides: list[str] | None, locked: bool, dry_run: bool = False) -> Job:
    from treadle.config.resolved import Config
    from treadle.job.job import Job

    job = Job(Config.resolve(recipe, overrides or ()), dry_run=dry_run)
    if locked:
        from treadle_tools.provenance import lock

        lock.enforce(job, recipe)
    return job


def run_folder(path: Path) -> RunFolder:
    from treadle.store.folder import REPAIR, RunFolder

    folder = RunFolder(path.absolute())
    if folder.has_lost_manifest():
        raise Refused(f"{path / 'manifest.json'} is missing or damaged. {REPAIR}")
    if (path / "chain.json").exists():
        steps = sorted(str(each) for each in path.iterdir() if each.is_symlink())
        raise Refused(f"{path} is a chain. Name one of its steps: {', '.join(steps)}")
    if not folder.exists():
        raise Refused(f"{path} is not a run folder. `treadle runs` lists them.")
    return folder


def print_result(result: Any, as_json: bool) -> None:
    """Of a function of the Python API."""
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))
