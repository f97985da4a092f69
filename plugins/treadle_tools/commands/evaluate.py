"""`treadle eval`."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.errors import Refused
from treadle_tools.commands.arguments import JsonOption, RunArgument, print_json, run_folder

if TYPE_CHECKING:
    from treadle.contracts.dataset import Split
from treadle_tools.commands.arguments import CheckpointOption


class HeldOut(enum.StrEnum):
    validation = "validation"
    test = "test"


def evaluate(
    run: RunArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OVERRIDE]...", help="Such as train.seq_len=512 or data.field=body."
        ),
    ] = None,
    checkpoint: CheckpointOption = "last",
    split: Annotated[HeldOut, typer.Option(help="Which split of the run's data.")] = (
        HeldOut.validation
    ),
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Use all of this file, folder or pattern. Repeatable."),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, help="Use a fixed subset of this size, and not all.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a run's loss, perplexity and bits per byte."""
    from treadle_tools.inference.scoring import describe, files_as_validation, score
    from treadle_tools.inference.trained import Trained

    folder = run_folder(run)
    if data and split is HeldOut.test:
        raise Refused("--split: the files of --data are used whole, so leave it out.")
    changes = [*(files_as_validation(folder, data) if data else ()), *(overrides or ())]
    trained = Trained.open(folder, checkpoint, changes)
    name: Split = "test" if split is HeldOut.test else "validation"
    if not (figures := score(trained, [name], tokens).get(name)):
        raise Refused(
            "--data: these files hold no text."
            if data
            else f"--split: the run's {name} split is empty. Name other files with --data."
        )
    if as_json:
        print_json({"step": trained.step, "split": None if data else name, "data": data, **figures})
    else:
        print(describe(f"step {trained.step:,}, {', '.join(data or [name])}", figures))
