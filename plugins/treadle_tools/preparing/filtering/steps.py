"""A filter in its place in the recipe, and a source with its filters."""

import copy
import functools
import inspect
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import xxhash

from treadle import tools
from treadle.contracts.dataset import Workspace
from treadle.contracts.filter import DuplicateFilter, Filter
from treadle.data import DocumentDataset, Part, Record, RecordDataset, digest
from treadle.errors import Refused, TreadleError


class Step:
    """A filter under its dotted key. Sources of a blend share the steps of its filters."""

    def __init__(self, key: str, given: Filter, workspace: Workspace) -> None:
        kind: type[Filter] = type(given)
        is_idle = kind.keep is Filter.keep and kind.rewrite is Filter.rewrite
        if is_idle and not isinstance(given, DuplicateFilter):
            raise Refused(
                f"{key}: {kind.__name__} would do nothing. Give it a method `keep(self, text)` "
                "to remove documents, or `rewrite(self, text)` to change them."
            )
        self.key = key
        self.filter = copy.copy(given)  # What it loads must not pass for a setting the next time.
        self._workspace = workspace
        self._is_loaded = False
        with self.blamed("in `version`"):
            version = self.filter.version(workspace)
        settings = repr(sorted(vars(given).items()))
        self.fingerprint = digest(_code_of(cast(type, kind)), settings, version)

    def load(self) -> None:
        if not self._is_loaded:
            with self.blamed("in `load`"):
                self.filter.load(self._workspace)
            self._is_loaded = True

    @contextmanager
    def blamed(self, when: str) -> Iterator[None]:
        """Name this filter in whatever goes wrong."""
        try:
            with under(self.key):
                yield
        except TreadleError:
            raise
        except Exception as error:
            raise self.failure(when, error) from None

    def failure(self, when: str, error: BaseException) -> Refused:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {str(error)!r:.300} ({frame.filename}:{frame.lineno})"
        if isinstance(error, TreadleError):
            cause = str(error).removesuffix(".")
        return Refused(
            f"{self.key}: the filter failed {when}: {cause}. "
            f"Mend that, or leave the filter out with '~{self.key}'."
        )


@contextmanager
def under(key: str) -> Iterator[None]:
    """Make the messages that speak of `data` speak of `key`."""
    try:
        yield
    except TreadleError as error:
        if key != "data" and not str(error).startswith(key):
            error.args = (tools.load("rekeyed")(str(error), key),)
        raise


@functools.cache
def _code_of(kind: type) -> list[str]:
    """Hashes of the files that define a class, so that a filter runs again once it is edited."""
    hashes = [kind.__qualname__]
    for each in kind.__mro__:
        if issubclass(each, Filter):
            try:
                hashes.append(xxhash.xxh3_64_hexdigest(Path(inspect.getfile(each)).read_bytes()))
            except (OSError, TypeError):  # As in a notebook. No other process can trust its work.
                hashes.append(uuid.uuid4().hex)
    return hashes


@dataclass(frozen=True)
class Source:
    key: str
    dataset: DocumentDataset
    parts: Sequence[Part]
    steps: Sequence[Step]

    def rewritten(self, document: str | Record, rewrite: Callable[[str], str]) -> str | Record:
        if isinstance(document, str):
            return rewrite(document)
        assert isinstance(self.dataset, RecordDataset)
        if (record := self.dataset.rewrite_record(document, rewrite)) is None:
            raise Refused(
                f"{type(self.dataset).__name__} has no `rewrite_record`, so its records can be "
                "removed but not changed"
            )
        return record

    def passages(self, document: str | Record) -> list[str]:
        """The texts that filters rewrite one by one, such as the messages of a chat."""
        found: list[str] = []

        def note(text: str) -> str:
            found.append(text)
            return text

        self.rewritten(document, note)
        return found

    def compared(self, document: str | Record) -> str:
        if isinstance(document, str):
            return document
        assert isinstance(self.dataset, RecordDataset)
        return self.dataset.compared_text(document)

    def places(self, part: Part, rows: Sequence[int]) -> dict[int, str]:
        """Where documents are, in words."""
        if part.locate:
            return dict(part.locate(set(rows)))
        number = next(number for number, each in enumerate(self.parts, 1) if each is part)
        within = f"part {number} of {self.key}" if len(self.parts) > 1 else self.key
        return {row: f"document {row + 1:,} of {within}" for row in rows}


def text_of(document: str | Record) -> str:
    return document if isinstance(document, str) else document.text


def is_held_out(part: Part) -> bool:
    """Documents that the user named for validation or testing are rewritten, but never removed."""
    return part.split in ("validation", "test")
