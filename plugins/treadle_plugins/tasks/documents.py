"""Held-out text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from treadle import ItemResult, TaskResult
from treadle.data import Skipped
from treadle_plugins.datasets.fields import CHOOSE_FIELD, texts_in
from treadle_plugins.datasets.reader import Unit
from treadle_plugins.datasets.rows import Record
from treadle_plugins.tasks.file_task import FileTask

if TYPE_CHECKING:
    from treadle import Scorer


@dataclass(kw_only=True)
class Documents(FileTask[tuple[str, str]]):
    """`bits_per_byte` of whole documents, each by itself. It can compare tokenizers."""

    field: str = "text"
    """The field with the text."""
    unit: Unit = "file"
    """What makes one document of plain text, as for `text`."""
    window: Annotated[int, Field(ge=1)] = 2048
    """A longer document is read this many tokens at a time, or as many as the model sees."""

    _advice = CHOOSE_FIELD

    def metric_names(self) -> Sequence[str]:
        return ("bits_per_byte",)

    def score(self, scorer: Scorer) -> TaskResult:
        log_probs = scorer.text_likelihoods([text for _, text in self._items], self.window)
        return TaskResult(
            [
                ItemResult(
                    values={"bits_per_byte": -log_prob / math.log(2)},
                    weights={"bits_per_byte": len(text.encode())},
                    details={"where": where},
                )
                for (where, text), log_prob in zip(self._items, log_probs, strict=True)
            ]
        )

    def _fields(self) -> tuple[str, ...]:
        return (self.field,)

    def _unit(self) -> Unit:
        return self.unit

    def _parse(self, row: Record) -> Iterator[tuple[str, str] | Skipped]:
        for text in texts_in(self.field, row):
            if isinstance(text, Skipped):
                yield text
            elif isinstance(text, str) and text.strip():
                yield row.where(), text
