"""Documents that give away the items of a benchmark."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from treadle import Filter, Finding, LocalPath, Refused, Workspace
from treadle.data import Part, digest
from treadle_plugins.datasets.corpus import Corpus
from treadle_plugins.datasets.decoding import Encodings
from treadle_plugins.datasets.reader import Format, Quoting, Reader, Unit
from treadle_plugins.datasets.rows import Record
from treadle_plugins.filters import words

if TYPE_CHECKING:
    from treadle import Plan

log = logging.getLogger("treadle")

_NAMES = (
    "text", "context", "question", "answer", "prompt", "reply", "response", "completion", "problem",
    "solution", "instruction", "input", "output", "passage", "sentence", "query", "choice",
    "message", "conversation",
)  # fmt: skip
_USUAL_COLUMNS = (*_NAMES, *(f"{name}s" for name in _NAMES))
_OPTIONS = ("choices", "options", "endings")


@dataclass(kw_only=True)
class Decontaminate(Filter):
    """Removes documents that share a long run of words with an item of a task or a text file.

    Case, spacing and punctuation are ignored, and each Chinese character counts as a word.
    """

    paths: Sequence[LocalPath] = ()
    """Files, folders, patterns or URLs with the items, in any format that `text` reads."""
    ngram: Annotated[int, Field(ge=1)] = 13
    """How many words in a row a document must share with an item."""
    min_words: Annotated[int, Field(ge=1)] = 5
    """A text that is shorter than `ngram` must be found whole. One that is shorter than this would
    be found everywhere, so it counts only together with the rest of its row."""
    fields: Sequence[str] = ()
    """The fields that hold the items. By default all of a JSON row's, and a table's columns with
    usual names such as `question`, `answer` and `text`."""
    unit: Unit = "line"
    """What makes one item in a text file."""
    include: Sequence[str] = ()
    """Of the files in folders, take only those that match one of these."""
    exclude: Sequence[str] = ()
    """Leave out files and folders that match one of these."""
    format: Format = "auto"
    """How to read the files, as for `text`."""
    encoding: Encodings = None
    """For files that aren't UTF-8, as for `text`."""
    quoting: Quoting = "auto"
    """Whether quotation marks enclose the cells of CSV and TSV, as for `text`."""
    skip_bad: bool = False
    """Skip rows that can't be read, instead of stopping at the first."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        key = plan.key_of(self)
        if not self.paths:
            message = "is needed: name the task or text files to keep out of the training data."
            return [Finding("error", f"{key}.paths", message, f"{key}.paths=task.jsonl")]
        return self._corpus().findings(plan, key, self._item)

    def version(self, workspace: Workspace) -> str:
        return digest(words.VERSION, [part.key() for part in self._parts(workspace)])

    def load(self, workspace: Workspace) -> None:
        grams: dict[int, list[NDArray[np.uint64]]] = defaultdict(list)
        too_short = 0
        for part in self._parts(workspace):
            items: Iterable[Any] = part.documents()
            for texts in (item for item in items if isinstance(item, list)):
                hashed = [h for h in map(words.word_hashes, texts) if len(h) >= self._fewest]
                if not hashed and any(text.strip() for text in texts):
                    too_short += 1
                for hashes in hashed:
                    length = min(len(hashes), self.ngram)
                    grams[length].append(words.ngrams(hashes, length))
        if not grams:
            raise Refused(
                f"data.paths: these files hold no text of {self._fewest} words or more. Name the "
                "fields with data.fields=NAME, or allow shorter texts with data.min_words=3."
            )
        if too_short:
            log.warning(
                f"decontaminate: {too_short:,} item(s) have fewer than {self._fewest} words, and "
                "aren't looked for. Lower the filter's min_words to include them."
            )
        self._known = {length: _HashSet(np.concatenate(each)) for length, each in grams.items()}

    def keep(self, text: str) -> bool:
        hashes = words.word_hashes(text)
        return not any(known.has_any(words.ngrams(hashes, n)) for n, known in self._known.items())

    @property
    def _fewest(self) -> int:
        return min(self.min_words, self.ngram)

    def _item(self, row: Record) -> list[list[str]]:
        """The texts of a row to look for: each alone, and those that are read together."""
        value = row.value
        if self.fields and isinstance(value, dict):
            value = {name: row.get(name) for name in self.fields}
        options: list[str] = []
        if isinstance(value, dict):
            options = list(_strings([value.get(name) for name in _OPTIONS]))
            value = {name: each for name, each in value.items() if name not in _OPTIONS}
        texts = list(_strings(value))
        found = [*texts, " ".join(texts + options)] if len(texts + options) > 1 else texts
        # Alone, a short choice such as "none of the above is true" gives nothing away.
        found += [each for each in options if len(words.words(each)) >= self.ngram]
        if isinstance(context := row.get("context"), str):
            found += [f"{context} {option}" for option in options]
        return [found]

    def _parts(self, workspace: Workspace) -> list[Part]:
        return self._corpus().parts(workspace, self._item)

    def _corpus(self) -> Corpus:
        reader = Reader(
            fields=tuple(self.fields) or _USUAL_COLUMNS,
            advice="Name the columns that hold the items with data.fields=NAME,NAME.",
            format=self.format,
            unit=self.unit,
            encoding=self.encoding,
            quoting=self.quoting,
            skip_bad=self.skip_bad,
        )
        return Corpus(paths=self.paths, include=self.include, exclude=self.exclude, reader=reader)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        if value.get("role") != "system":  # A system prompt is shared with chats that are no items.
            yield from _strings([each for name, each in value.items() if name != "role"])
    elif isinstance(value, list):
        for each in value:
            yield from _strings(each)


class _HashSet:
    """Sorted hashes behind a table of their first bits, which rules out most others at a glance."""

    def __init__(self, hashes: NDArray[np.uint64]) -> None:
        self._sorted = np.sort(hashes)
        bits = len(hashes).bit_length() + 3
        self._shift = np.uint64(64 - bits)
        self._begins = np.zeros(2**bits, bool)
        self._begins[hashes >> self._shift] = True

    def has_any(self, hashes: NDArray[np.uint64]) -> bool:
        likely = hashes[self._begins[hashes >> self._shift]]
        nearest = self._sorted.take(self._sorted.searchsorted(likely), mode="clip")
        return bool((nearest == likely).any())
