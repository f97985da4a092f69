"""`treadle.evaluate` with `task`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from treadle.errors import Refused
from treadle.redaction import without_secrets
from treadle.store.folder import RunFolder
from treadle_tools.api.arguments import ModelLike, PathLike, open_model, pretrained_name
from treadle_tools.benchmarking.choosing import Tasks, find_tasks
from treadle_tools.benchmarking.comparison import Comparison, compare, refuse_overwriting
from treadle_tools.inference.trained import Trained

Models: TypeAlias = ModelLike | Sequence[ModelLike] | Mapping[str, ModelLike]


def score_tasks(
    models: Models,
    tasks: Tasks,
    overrides: Sequence[str],
    checkpoint: str | int,
    chat_template: bool,
    items: PathLike | None,
) -> Comparison:
    """All tasks are read, and all models found, before the first is scored."""
    of_tasks = [line for line in overrides if line.lstrip("+").startswith("task.")]
    of_models = [line for line in overrides if line not in of_tasks]
    items_file = None if items is None else Path(items)
    if items_file is not None:
        refuse_overwriting(items_file)
    labelled, found = _labelled(models), find_tasks(tasks, of_tasks)
    if not labelled or not found:
        raise Refused("Name at least one model and one task.")
    for task in found.values():
        task.load()
    has_run = any(pretrained_name(model) is None for model in labelled.values())
    opened = {
        label: _open(model, checkpoint, has_run, of_models) for label, model in labelled.items()
    }
    return compare(opened, found, chat_template, items_file)


def _labelled(models: Models) -> dict[str, ModelLike]:
    if isinstance(models, Mapping):
        return dict(models)
    labelled: dict[str, ModelLike] = {}
    for model in [models] if isinstance(models, RunFolder | str | os.PathLike) else models:
        label = without_secrets(os.fspath(model.path if isinstance(model, RunFolder) else model))
        if label in labelled:
            raise Refused(f"{label} is named twice. For another checkpoint, write RUN:STEP.")
        labelled[label] = model
    return labelled


def _open(
    model: ModelLike, checkpoint: str | int, has_run: bool, overrides: Sequence[str]
) -> Trained:
    """`checkpoint` is for the runs among the models, unless one is written `RUN:CHECKPOINT`."""
    if isinstance(model, str) and not os.path.lexists(model):
        path, _, which = model.rpartition(":")
        if path and RunFolder(Path(path).absolute()).exists():
            return open_model(path, which, overrides)
    if has_run and pretrained_name(model) is not None:
        checkpoint = "last"
    return open_model(model, checkpoint, overrides)
