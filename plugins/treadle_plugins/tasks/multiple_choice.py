"""Questions whose answer is the likeliest of a few."""

from __future__ import annotations

import json
import logging
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle import ItemResult, TaskResult
from treadle_plugins.datasets.files import printable
from treadle_plugins.datasets.rows import Record
from treadle_plugins.tasks.few_shot import FewShot, Question
from treadle_plugins.tasks.file_task import BadRow, as_text, value_in

if TYPE_CHECKING:
    from treadle import Scorer

log = logging.getLogger("treadle")


@dataclass(frozen=True, kw_only=True)
class _Item(Question):
    choices: list[str]
    answer: int


@dataclass(kw_only=True)
class MultipleChoice(FewShot[_Item]):
    """Rows of `context`, `choices` and `answer`. A space joins the context and each choice.

    `acc` is the share of items whose likeliest choice is the answer. For `acc_norm`, each
    log-likelihood is first divided by the choice's characters, as in lm-eval.
    """

    context: str = "context"
    """The field with the question."""
    choices: str = "choices"
    """The field with the list of choices. A CSV cell holds it as JSON."""
    answer: str = "answer"
    """The field with the right choice's index, counted from 0, or its letter."""

    _advice = "Name the columns with task.context=NAME task.choices=NAME task.answer=NAME."

    def metric_names(self) -> Sequence[str]:
        return ("acc", "acc_norm")

    def score(self, scorer: Scorer) -> TaskResult:
        asked = zip(self._prompts, self._items, strict=True)
        pairs = [(prompt, f" {choice}") for prompt, item in asked for choice in item.choices]
        likelihoods, results = iter(scorer.likelihoods(pairs)), []
        for item in self._items:
            own = [next(likelihoods) for _ in item.choices]
            log_probs = np.array([each.log_prob for each in own])
            chosen = int(log_probs.argmax())
            normalized = log_probs / [len(choice) for choice in item.choices]
            values = {"acc": chosen == item.answer, "acc_norm": normalized.argmax() == item.answer}
            details = {
                "where": item.where,
                "answer": item.answer,
                "chosen": chosen,
                "log_likelihoods": log_probs.tolist(),
                "cut": any(each.is_cut for each in own),
            }
            # Among NaNs, argmax takes the first, which would pass for a choice.
            factor = np.nan if np.isnan(log_probs).any() else 1.0
            marks = {name: float(is_right) * factor for name, is_right in values.items()}
            results.append(ItemResult(values=marks, details=details))
        return TaskResult(results)

    def _read(self, path: str, limit: int | None) -> list[_Item]:
        items = super()._read(path, limit)
        # Only a warning, as some tasks compare whole sentences.
        if blank := [item.where for item in items if not item.context.strip()]:
            log.warning(f"{printable(blank[0])}: the context is blank ({len(blank):,} in all).")
        return items

    def _fields(self) -> tuple[str, ...]:
        return (self.context, self.choices, self.answer)

    def _parse(self, row: Record) -> Iterator[_Item]:
        context = as_text(value_in(row, self.context, "context"), "the context")
        choices = _choices(value_in(row, self.choices, "choices"))
        answer = _index(value_in(row, self.answer, "answer"), choices)
        solution = f" {choices[answer]}"
        yield _Item(
            where=row.where(), context=context, solution=solution, choices=choices, answer=answer
        )


def _choices(value: Any) -> list[str]:
    advice = 'Write them as JSON, as in ["yes", "no"]'
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRow(f"the choices are {value!r:.60}, which is no list", advice) from None
    if not isinstance(value, list) or len(value) < 2:
        raise BadRow(f"the choices are {value!r:.60}, and not a list of two or more", advice)
    choices = [as_text(choice, f"choice {index}") for index, choice in enumerate(value)]
    for index, choice in enumerate(choices):
        if not choice.strip():
            raise BadRow(f"choice {index} is blank", "Fill it in or remove it")
    return choices


def _index(value: Any, choices: Sequence[str]) -> int:
    """A table's cells are text, and a spreadsheet may write 2 as 2.0."""
    count, written = len(choices), str(value).strip().upper()
    spellings = {text: index for index in range(count) for text in (f"{index}", f"{index}.0")}
    letters = {letter: index for index, letter in enumerate(string.ascii_uppercase[:count])}
    advice = f"Write a number from 0 to {count - 1}"
    if (index := (spellings | letters).get(written)) is None:
        fault = f"the answer {value!r:.40} is not the index of one of the {count} choices"
        raise BadRow(fault, f"{advice}, or a letter from A to {max(letters)}")
    others = [choice.strip().upper() for place, choice in enumerate(choices) if place != index]
    if written in letters and written in others:
        raise BadRow(f"the answer {value!r} is one choice's letter and another's text", advice)
    return index
