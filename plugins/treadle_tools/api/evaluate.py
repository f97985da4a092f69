"""`treadle.evaluate`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, overload

from treadle.config.overrides import Overrides, as_lines
from treadle.errors import Refused
from treadle_tools.api.arguments import ModelLike, PathLike, folder_of, open_model, pretrained_name
from treadle_tools.api.tasks import Models, score_tasks
from treadle_tools.api.train import begin_call
from treadle_tools.benchmarking.choosing import Tasks
from treadle_tools.benchmarking.comparison import Comparison
from treadle_tools.inference.scoring import describe, files_as_validation, score


@dataclass(frozen=True, kw_only=True)
class Scores:
    """How well a model predicts some text. A figure that doesn't apply is None."""

    loss: float | None
    perplexity: float | None
    bits_per_byte: float | None
    metrics: dict[str, float] = field(default_factory=dict)
    """The objective's own, such as DPO's `accuracy`."""


@dataclass(frozen=True, kw_only=True)
class EvalResult(Scores):
    """The scores on all of the text. `print` it for the text of `treadle eval`."""

    step: int
    split: str | None
    """None if `data` was scored instead."""
    data: list[str] | None
    sources: dict[str, Scores]
    """For a blend, the scores on each source."""

    def to_dict(self) -> dict[str, Any]:
        found = dataclasses.asdict(self)
        for scores in (found, *found["sources"].values()):
            if not scores["metrics"]:
                del scores["metrics"]
        return found

    def __str__(self) -> str:
        scored = ", ".join(self.data) if self.data else self.split
        return describe(f"step {self.step:,}, {scored}", self.to_dict())


@overload
def evaluate(
    model: ModelLike,
    overrides: Overrides = (),
    *,
    checkpoint: str | int = "last",
    split: Literal["validation", "test"] = "validation",
    data: PathLike | Sequence[PathLike] | None = None,
    tokens: int | None = None,
) -> EvalResult: ...


@overload
def evaluate(
    model: Models,
    overrides: Overrides = (),
    *,
    checkpoint: str | int = "last",
    task: Tasks,
    chat_template: bool = False,
    items: PathLike | None = None,
) -> Comparison: ...


def evaluate(
    model: Models,
    overrides: Overrides = (),
    *,
    checkpoint: str | int = "last",
    split: Literal["validation", "test"] = "validation",
    data: PathLike | Sequence[PathLike] | None = None,
    tokens: int | None = None,
    task: Tasks | None = None,
    chat_template: bool = False,
    items: PathLike | None = None,
) -> EvalResult | Comparison:
    """A model's loss, perplexity and bits per byte, on a split of its run or on the files `data`.

    `checkpoint` is `last`, `best`, `start` or a step. `tokens` limits it to a fixed subset.

    With `task`, it is instead the scores on those tasks. `model` and `task` may then be lists, or
    dicts whose keys name them in the table. `items` is a file for each item's result.
    """
    begin_call()
    if task is not None:
        if data or tokens is not None or split != "validation":
            raise Refused(
                "--task doesn't go with --data, --split or --tokens, which measure the loss. "
                "For fewer items, add task.limit=N."
            )
        return score_tasks(model, task, as_lines(overrides), checkpoint, chat_template, items)
    if isinstance(model, Mapping | Sequence) and not isinstance(model, str):
        raise Refused("Several models are compared on tasks. Add --task FILE_OR_NAME.")
    if chat_template or items is not None:
        raise Refused("--chat-template and --items are for tasks. Add --task FILE_OR_NAME.")
    if isinstance(data, str | os.PathLike):
        data = [data]
    paths = [os.fspath(path) for path in data or ()]
    if split not in ("validation", "test"):
        raise Refused(f"--split: {split!r} is neither 'validation' nor 'test'.")
    if paths and split == "test":
        raise Refused("--split: the files of --data are used whole, so leave it out.")
    if tokens is not None and tokens < 1:
        raise Refused(f"--tokens: {tokens} is less than 1.")

    if pretrained_name(model) is None:
        model = folder_of(model)
        changes = files_as_validation(model.config().tree, paths) if paths else []
    elif paths:
        changes = files_as_validation({"data": {}}, paths)
    else:
        raise Refused(f"{model} is no run, so it has no data of its own. Name files with --data.")
    trained = open_model(model, checkpoint, [*changes, *as_lines(overrides)])
    figures = score(trained, [split], tokens).get(split)
    if not figures and paths:
        raise Refused("--data: these files hold no text.")
    if not figures:
        raise Refused(f"--split: the run's {split} split is empty. Name other files with --data.")
    sources = {name: Scores(**found) for name, found in figures.pop("sources").items()}
    return EvalResult(
        step=trained.step,
        split=None if paths else split,
        data=paths or None,
        sources=sources,
        **figures,
    )
