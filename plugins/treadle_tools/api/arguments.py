"""Turns what a caller names into what the tools work with."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from treadle.config.recipe import ChainOfRuns, Recipe
from treadle.config.resolved import RecipeLike, load_recipe
from treadle.errors import Refused
from treadle.redaction import is_url
from treadle.store.folder import RunFolder
from treadle_tools.commands.arguments import run_folder
from treadle_tools.inference.trained import Trained
from treadle_tools.recovery.copies import RunCopy

PathLike: TypeAlias = str | os.PathLike[str]
ModelLike: TypeAlias = RunFolder | PathLike

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def folder_of(model: ModelLike) -> RunFolder:
    if isinstance(model, str) and is_url(model):
        return RunCopy.of(model, "RUN").refresh()
    if isinstance(model, RunCopy):
        return model
    path = model.path if isinstance(model, RunFolder) else Path(model)
    _refuse_checkpoint(path)
    _refuse_gguf(path)
    return run_folder(path)


def _refuse_gguf(path: Path) -> None:
    for file in (path, path / "model.gguf"):
        if file.suffix == ".gguf" and file.is_file() and not RunFolder(path).exists():
            raise Refused(
                f"{file} is for llama.cpp: `llama-server -m {shlex.quote(str(file))}`. "
                "Here, name the model from which it was exported."
            )


def _refuse_checkpoint(path: Path) -> None:
    """Other tools take a checkpoint's folder, and `run.parent` takes RUN:STEP."""
    if path.parent.name == "checkpoints" and (step := re.fullmatch(r"step-(\d+)", path.name)):
        run, which = path.parent.parent, str(int(step[1]))
    elif ":" in path.name and not path.exists():
        name, _, which = path.name.rpartition(":")
        run = path.parent / name
    else:
        return
    if RunFolder(run).exists():
        raise Refused(
            f"{path} is a checkpoint. Name its run: `{run} --checkpoint {which}`, "
            f"or `{run}:{which}` for `treadle merge`."
        )


def open_model(model: ModelLike, checkpoint: str | int, overrides: Sequence[str] = ()) -> Trained:
    """A run, a Hugging Face folder or a name on the hub."""
    if (name := pretrained_name(model)) is None:
        return Trained.open(folder_of(model), str(checkpoint), overrides)
    if checkpoint != "last":
        raise Refused(f"--checkpoint: {model} is no run, so it has none. Leave it out.")
    return Trained.pretrained(name, overrides)


def pretrained_name(model: ModelLike) -> str | None:
    """None if `model` is a run, or is meant as one."""
    if isinstance(model, RunFolder) or is_url(name := os.fspath(model)):
        return None
    path = Path(name)
    if (path / "config.json").is_file():
        return str(path.absolute())
    # runs/misspelt has the form of a name on the hub, but its first part is a folder here.
    is_here = path.exists() or Path(name.partition("/")[0] or "/").exists()
    return name if not is_here and isinstance(model, str) and _HUB_NAME.fullmatch(name) else None


def recipe_name(recipe: RecipeLike) -> str:
    """What stands for `recipe` in a command. For a `Recipe`, its registered name or its file."""
    if not isinstance(recipe, Recipe | ChainOfRuns):
        return os.fspath(recipe)
    _, name, file, is_installed = load_recipe(recipe, or_chain=True)
    return name if is_installed or file is None else str(file)
