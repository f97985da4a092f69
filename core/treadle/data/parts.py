"""The units in which a corpus is read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from treadle.contracts.dataset import Split
from treadle.errors import Refused

MAX_DOCUMENT_BYTES = 256 * 10**6


@dataclass(frozen=True)
class Skipped:
    """Stands in for a row that is left out. Rows are counted by reason, and reported."""

    reason: str
    """A plural phrase that follows a number: `rows of invalid JSON`."""


Document: TypeAlias = str | Skipped | None

_EMPTY = Skipped("empty or null documents")


@dataclass(frozen=True, kw_only=True)
class Part:
    """A stretch of a corpus that one process can read without the rest."""

    key: Callable[[], str]
    """Gives a hash that changes when the documents would. It is called only if needed."""
    documents: Callable[[], Iterable[Document]]
    """Yields the same documents in the same order each time. It runs in a forked process."""
    size: int | None = None
    """Roughly its bytes of text. None is for a long stream, which is saved in several pieces."""
    split: Split | None = None
    """The split of all its documents, or None to assign each by its hash."""


def contents(part: Part) -> Iterator[tuple[str, bytes] | Skipped]:
    """Each document of a part together with its UTF-8, or why it is left out."""
    for number, document in enumerate(part.documents(), 1):
        if isinstance(document, str) and document:
            try:
                raw = document.encode()
            except UnicodeEncodeError as error:
                raise Refused(
                    f"data: document {number} holds the lone surrogate "
                    f"{document[error.start]!a}, which isn't text. Mend it or leave it out."
                ) from None
            if len(raw) > MAX_DOCUMENT_BYTES:
                raise Refused(
                    f"data: document {number} has {len(raw):,} bytes, and the limit is "
                    f"{MAX_DOCUMENT_BYTES // 10**6} MB. Cut it into several documents."
                )
            yield document, raw
        elif isinstance(document, Skipped):
            yield document
        elif document is None or isinstance(document, str):
            yield _EMPTY
        else:
            raise Refused(
                f"data: document {number} is of type {type(document).__name__} "
                f"({document!r:.60}). A dataset must yield strings."
            )
