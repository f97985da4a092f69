"""`treadle eval`."""

from __future__ import annotations

from typing import Annotated, Literal

import typer

from treadle_tools.commands.arguments import (
    CheckpointOption,
    JsonOption,
    ModelArgument,
    print_result,
)


def evaluate(
    run: ModelArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OVERRIDE]...", help="Such as train.seq_len=512 or data.field=body."
        ),
    ] = None,
    checkpoint: CheckpointOption = "last",
    split: Annotated[
        Literal["validation", "test"], typer.Option(help="Which split of the run's data.")
    ] = "validation",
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
    from treadle_tools.api.evaluate import evaluate

    result = evaluate(
        run, overrides or (), checkpoint=checkpoint, split=split, data=data, tokens=tokens
    )
    print_result(result, as_json)
