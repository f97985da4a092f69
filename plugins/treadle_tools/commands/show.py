"""`treadle show`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle_tools.commands.arguments import (
    OVERRIDES_FOLLOW,
    JsonOption,
    OverridesArgument,
    print_json,
)

if TYPE_CHECKING:
    pass


app = typer.Typer()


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
        from treadle_tools.chains.resolved import resolve

        config = resolve(recipe, overrides or ())
    elif overrides:
        raise Refused("A run folder is shown as it is. Give overrides with a recipe.")
    else:
        config = Config.read(Path(recipe))
    if as_json:
        print_json(config.to_dict())
    else:
        print(config.to_yaml(), end="")
