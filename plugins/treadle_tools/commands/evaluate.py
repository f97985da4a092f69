"""`treadle eval`."""

from __future__ import annotations

import os
from typing import Annotated, Any, Literal

import typer

from treadle.errors import Refused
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
            metavar="[OVERRIDE]...",
            help="Such as data.field=body or task.shots=5. With --task, also more models.",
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
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE_OR_NAME", help="Score on this task instead. Repeatable."),
    ] = None,
    chat_template: Annotated[
        bool, typer.Option("--chat-template", help="Put a task's prompts into the chat template.")
    ] = False,
    items: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write each item's result here, as JSONL.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's loss, perplexity and bits per byte, or compare models on tasks."""
    from treadle_tools.api.evaluate import evaluate

    others = [word for word in overrides or () if _is_model(word)]
    if others and not task:
        raise Refused(
            f"'{others[0]}' is not an override, as in train.seq_len=512. To compare models, add "
            "--task FILE. For their loss, evaluate each by itself."
        )
    options: dict[str, Any] = {"split": split, "data": data, "tokens": tokens, "task": task}
    options |= {"checkpoint": checkpoint, "chat_template": chat_template, "items": items}
    lines = [word for word in overrides or () if word not in others]
    model: Any = [run, *others] if task else run
    print_result(evaluate(model, lines, **options), as_json)


def _is_model(word: str) -> bool:
    """A folder's name may hold an equals sign, as those of a sweep's trials do."""
    if "=" not in word:
        return not word.startswith("~") or word.startswith("~/")
    return any(os.path.isdir(path) for path in (word, word.rpartition(":")[0]))  # noqa: PTH112
