"""Passages whose last word is to be predicted, as in LAMBADA."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle import ItemResult, TaskResult
from treadle_plugins.datasets.reader import Unit
from treadle_plugins.datasets.rows import Record
from treadle_plugins.tasks.few_shot import FewShot, Question
from treadle_plugins.tasks.file_task import BadRow, as_text, value_in

if TYPE_CHECKING:
    from treadle import Scorer


@dataclass(kw_only=True)
class LastWord(FewShot[Question]):
    """Rows of `text`, or lines of plain text. The model predicts what follows the last space.

    `acc` is the share of words that it would write itself, and `perplexity` is that of a word.
    """

    field: str = "text"
    """The field with the passage."""

    _advice = "Name the column with task.field=NAME."

    def metric_names(self) -> Sequence[str]:
        return ("acc", "perplexity")

    def score(self, scorer: Scorer) -> TaskResult:
        pairs = list(zip(self._prompts, (item.solution for item in self._items), strict=True))
        results = []
        for item, found in zip(self._items, scorer.likelihoods(pairs), strict=True):
            is_right = math.nan if math.isnan(found.log_prob) else float(found.is_greedy)
            details = {
                "where": item.where,
                "answer": item.solution[1:],
                "log_likelihood": found.log_prob,
                "cut": found.is_cut,
            }
            values = {"acc": is_right, "perplexity": -found.log_prob}
            results.append(ItemResult(values=values, details=details))
        return TaskResult(results)

    def _fields(self) -> tuple[str, ...]:
        return (self.field,)

    def _unit(self) -> Unit:
        return "line"

    def _parse(self, row: Record) -> Iterator[Question]:
        value = row.value if isinstance(row.value, str) else value_in(row, self.field, "field")
        context, _, word = as_text(value, "the text").rstrip().rpartition(" ")
        if not context.strip():
            raise BadRow(f"the text {value!r:.60} has no word before its last")
        yield Question(where=row.where(), context=context, solution=f" {word}")
