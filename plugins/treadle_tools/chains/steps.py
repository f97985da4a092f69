"""The kinds of step that a chain has. Wherever one takes a model, it takes an earlier step."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from treadle.config.recipe import Recipe
from treadle.contracts.component import PathOrName


@dataclass(frozen=True)
class Train:
    """An ordinary run. A `Recipe` by itself stands for one without a `start`."""

    recipe: Recipe
    _: KW_ONLY
    start: str | None = None
    """The earlier step whose weights and tokenizer it begins with."""


@dataclass(frozen=True)
class Merge:
    """`treadle merge`."""

    models: Annotated[Sequence[str], Field(min_length=1)]
    _: KW_ONLY
    weights: Sequence[Annotated[float, Field(gt=0, allow_inf_nan=False)]] = ()
    add: str | None = None
    subtract: str | None = None
    scale: Annotated[float, Field(allow_inf_nan=False)] = 1.0


@dataclass(frozen=True)
class Evaluate:
    """Scores models side by side, each against the first."""

    models: Annotated[Sequence[str], Field(min_length=1)]
    _: KW_ONLY
    held_out: Sequence[str] = ()
    """Training steps, on the test split of whose data bits per byte are measured."""
    tasks: Sequence[PathOrName] = ()
    """As for `treadle eval --task`."""
    overrides: Sequence[str] = ()
    """As for `treadle eval`: the tasks' settings, as `task.shots=5`, and the models' `train`."""
    chat_template: bool = False
    """As `treadle eval --chat-template`."""


@dataclass(frozen=True)
class Export:
    """`treadle export`."""

    model: str
    _: KW_ONLY
    format: str | None = None
    dtype: Literal["fp32", "bf16", "fp16", "q8_0"] | None = None


Work: TypeAlias = Merge | Evaluate | Export
"""A step that is one process, and no run."""
Step: TypeAlias = Recipe | Train | Work

MODEL_SETTINGS = ("models", "model", "add", "subtract")
"""The settings of a `Work` that name models."""


def models_of(work: Work) -> list[str]:
    if isinstance(work, Export):
        return [work.model]
    if isinstance(work, Merge):
        return [*work.models, *filter(None, (work.add, work.subtract))]
    return list(work.models)
