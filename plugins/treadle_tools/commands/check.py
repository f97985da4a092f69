"""`treadle check`."""

from __future__ import annotations

from typing import Annotated

import typer

from treadle_tools.commands.arguments import (
    JsonOption,
    LockedOption,
    OverridesArgument,
    RecipeArgument,
    print_result,
)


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
    layouts: Annotated[
        bool, typer.Option("--layouts", help="List the layouts that fit, and the best's overrides.")
    ] = False,
    links: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="INSIDE BETWEEN",
            help="For --layouts, the GB/s that a GPU can send within its node, and to other nodes.",
        ),
    ] = None,
    locked: LockedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Print a recipe's plan and its mistakes. This takes seconds and needs no GPU."""
    from treadle_tools.api.check import check

    result = check(
        recipe,
        overrides or (),
        gpu=gpu,
        prepare=prepare,
        locked=locked,
        layouts=layouts,
        links=links,
    )
    print_result(result, as_json)
    raise typer.Exit(0 if result.ok else 2)
