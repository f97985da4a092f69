"""Turns what a caller names into what the tools work with."""

import os
from pathlib import Path
from typing import TypeAlias

from treadle.config.recipe import Recipe
from treadle.config.resolved import RecipeLike, load_recipe
from treadle.redaction import is_url
from treadle.store.folder import RunFolder
from treadle_tools.commands.arguments import run_folder
from treadle_tools.recovery.copies import RunCopy

PathLike: TypeAlias = str | os.PathLike[str]
ModelLike: TypeAlias = RunFolder | PathLike


def folder_of(model: ModelLike) -> RunFolder:
    if isinstance(model, str) and is_url(model):
        return RunCopy.of(model, "RUN").refresh()
    if isinstance(model, RunCopy):
        return model
    return run_folder(model.path if isinstance(model, RunFolder) else Path(model))


def recipe_name(recipe: RecipeLike) -> str:
    """What stands for `recipe` in a command. For a `Recipe`, its registered name or its file."""
    if not isinstance(recipe, Recipe):
        return os.fspath(recipe)
    _, name, file, is_installed = load_recipe(recipe)
    return name if is_installed or file is None else str(file)
