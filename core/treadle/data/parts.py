"""The units in which a corpus is read."""

import resource
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from treadle.contracts.dataset import Split
from treadle.contracts.hardware import host_memory
from treadle.errors import Refused

MAX_DOCUMENT_BYTES = 256 * 10**6

_MEMORY_PER_BYTE = 16  # The row, its text and that text's UTF-8, and several copies of its ids.


def document_room() -> int:
    """The bytes of the largest document that this process has the memory to encode."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    memory = min([host_memory(), *(each for each in limits if each != resource.RLIM_INFINITY)])
    return min(memory // _MEMORY_PER_BYTE, MAX_DOCUMENT_BYTES)


@dataclass(frozen=True)
class Skipped:
    """Stands in for a row that is left out. Rows are counted by reason, and reported."""

    reason: str
    """A plural phrase that follows a number: `rows of invalid JSON`."""


@dataclass(frozen=True, kw_only=True)
class Record:
    """A document of a `RecordDataset`."""

    value: Any
    """Whatever the dataset's encoder needs."""
    text: str
    """Its words, for a tokenizer to learn from."""
    subject: str
    """Records with the same subject, such as replies to one prompt, go to the same split."""


Document: TypeAlias = str | Record | Skipped | None
Arrays: TypeAlias = Mapping[str, NDArray[Any]]
"""An encoded record: `tokens`, and any other arrays of integers with an entry for each token."""


class RecordEncoder(Protocol):
    @property
    def key(self) -> str:
        """A hash of all that decides the arrays, besides the records and the codec's ids."""

    def __call__(self, records: Sequence[Record], /) -> Iterable[Arrays | Skipped]:
        """Encode in a forked process, perhaps on several threads. All give the same names."""


class Content(NamedTuple):
    """A document that isn't left out."""

    text: str
    raw: bytes
    """The text as UTF-8."""
    record: Record | None

    def hash(self) -> int:
        """What decides its split."""
        return xxh3_64_intdigest(self.record.subject.encode() if self.record else self.raw)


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
    notes: tuple[str, ...] = ()
    """Sentences for the user, such as which files were left out."""
    locate: Callable[[Collection[int]], Mapping[int, str]] | None = None
    """Gives the file and line of the documents with these indices, for messages."""


def contents(part: Part) -> Iterator[Content | Skipped]:
    """Each document of a part together with its UTF-8, or why it is left out."""
    for number, document in enumerate(part.documents(), 1):
        if isinstance(document, Record):
            yield Content(document.text, document.text.encode(), document)
        elif isinstance(document, str) and document:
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
            yield Content(document, raw, None)
        elif isinstance(document, Skipped):
            yield document
        elif document is None or isinstance(document, str):
            yield _EMPTY
        else:
            raise Refused(
                f"data: document {number} is of type {type(document).__name__} "
                f"({document!r:.60}). A dataset must yield strings."
            )
