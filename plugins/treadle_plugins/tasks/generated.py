"""Questions that the model answers in its own words."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from treadle import ItemResult, TaskResult
from treadle_plugins.datasets.rows import Record, matching
from treadle_plugins.tasks.few_shot import FewShot, Question
from treadle_plugins.tasks.file_task import BadRow, as_text, value_in

if TYPE_CHECKING:
    from treadle import Scorer

CONTEXT_FIELDS = ("context", "question", "prompt")

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


@dataclass(frozen=True, kw_only=True)
class _Item(Question):
    answers: list[str]


@dataclass(kw_only=True)
class Generated(FewShot[_Item]):
    """Rows of `context` and `answer`. The model writes greedily, and `acc` is the share that match.

    An answer may be a list, of which any one is right.
    """

    context: str | None = None
    """The field with the question. By default it is `context`, `question` or `prompt`."""
    answer: str = "answer"
    """The field with the answer."""
    match: Literal["exact", "number", "pattern"] = "exact"
    """What must be equal: all but the space around the two texts, the last number in each, or
    what `pattern` finds."""
    pattern: str | None = None
    """A regular expression whose first match counts, or that match's first group. An answer in
    which it finds nothing counts whole."""
    max_tokens: Annotated[int, Field(ge=1)] = 256
    """The most that the model may write."""
    stops: Sequence[str] | None = None
    """Texts that end an answer. By default that is a new line for `exact`, and otherwise a blank
    line. Under the chat template only the end of the turn does."""

    _advice = "Name the columns with task.context=NAME task.answer=NAME."

    def __post_init__(self) -> None:
        if (self.match == "pattern") != (self.pattern is not None):
            raise ValueError("match=pattern and pattern=REGEX go together. Give both or neither.")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"pattern {self.pattern!r} is not valid: {error}.") from None

    def metric_names(self) -> Sequence[str]:
        return ("acc",)

    def score(self, scorer: Scorer) -> TaskResult:
        stops = self.stops
        if stops is None:
            stops = [] if scorer.chat_template else ["\n" if self.match == "exact" else "\n\n"]
        completions, results = scorer.complete(self._prompts, self.max_tokens, stops), []
        for item, completion in zip(self._items, completions, strict=True):
            right = [self._essence(answer) or answer.strip() for answer in item.answers]
            details = {
                "where": item.where,
                "answers": item.answers,
                "written": completion.text,
                "ended": completion.ended,
                "cut": completion.is_cut,
            }
            is_right = self._essence(completion.text) in right
            results.append(ItemResult(values={"acc": float(is_right)}, details=details))
        return TaskResult(results)

    def _essence(self, text: str) -> str | None:
        """The part of a text that is compared, if it has one."""
        text = unicodedata.normalize("NFC", text)
        if self.match == "number":
            numbers = _NUMBER.findall(text.replace("−", "-"))
            return str((Decimal(numbers[-1].replace(",", "")) + 0).normalize()) if numbers else None
        if self.pattern is None:
            return text.strip()
        if found := re.search(self.pattern, text):
            return next((group for group in found.groups() if group), found[0]).strip()
        return None

    def _fields(self) -> tuple[str, ...]:
        return (*((self.context,) if self.context else CONTEXT_FIELDS), self.answer)

    def _parse(self, row: Record) -> Iterator[_Item]:
        present = [name for name in CONTEXT_FIELDS if row.get(name) is not None]
        if self.context is None and len(present) > 1:
            fault = f"both '{present[0]}' and '{present[1]}' could be the question"
            raise BadRow(fault, "Join them in one field and name it with task.context=NAME")
        names = row.value if isinstance(row.value, dict) else ()
        blank = [name for name in CONTEXT_FIELDS if matching(name, names)]
        field = self.context or (*present, *blank, "context")[0]
        context = as_text(value_in(row, field, "context"), "the context")
        given = value_in(row, self.answer, "answer")
        answers = [
            as_text(a, "the answer") for a in (given if isinstance(given, list) else [given])
        ]
        if not context.strip() or not answers or not all(map(str.strip, answers)):
            raise BadRow(f"the {'answer' if context.strip() else 'context'} is blank", "Fill it in")
        if self.match == "number" and not all(map(self._essence, answers)):
            raise BadRow(f"the answer {given!r:.60} holds no number")
        yield _Item(where=row.where(), context=context, solution=f" {answers[0]}", answers=answers)
