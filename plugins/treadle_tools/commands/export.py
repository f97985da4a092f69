"""`treadle export`."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle_tools.commands.arguments import JsonOption, RunArgument, print_json, run_folder

if TYPE_CHECKING:
    pass
from treadle_tools.commands.arguments import CheckpointOption


class WeightType(enum.StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def export(
    run: RunArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder, or an earlier export.")],
    checkpoint: CheckpointOption = "last",
    dtype: Annotated[
        WeightType | None,
        typer.Option(help="The default is the checkpoint's, which loses nothing."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run's model and tokenizer into a folder that other programs load."""
    from treadle_tools.inference import exporting
    from treadle_tools.inference.trained import Trained

    trained = Trained.open(run_folder(run), checkpoint)
    files = exporting.export(trained, out.absolute(), dtype.value if dtype else None)
    if as_json:
        print_json({"step": trained.step, "path": str(out.absolute()), "files": files})
    else:
        print(f"Exported step {trained.step:,} to {out}")
