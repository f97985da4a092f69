"""What the tasks that read a user's file share."""

from __future__ import annotations

import contextlib
import logging
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import Field

from treadle import LocalPath, Refused, Task
from treadle.data import Skipped
from treadle_plugins.datasets.chats.messages import is_blank
from treadle_plugins.datasets.decoding import Encodings, flaw_in
from treadle_plugins.datasets.files import File, Selection, printable, survey
from treadle_plugins.datasets.reader import Format, Quoting, Reader, Unit
from treadle_plugins.datasets.rows import Convert, Record, listed, matching
from treadle_plugins.datasets.streams import Extent

log = logging.getLogger("treadle")

Item = TypeVar("Item")

_DATA_SETTING = re.compile(
    r"\bdata\.(?=(skip_bad|encoding|format|field|unit|quoting|exclude|prompt|reply|template)[=:])"
)


class BadRow(Exception):
    """What is wrong with a row, and any advice."""


@contextlib.contextmanager
def about_tasks() -> Iterator[None]:
    """The readers advise on a dataset's settings. A task has the same, under another key."""
    try:
        yield
    except Refused as error:
        raise Refused(_DATA_SETTING.sub("task.", str(error))) from None


def read(path: str, reader: Reader, convert: Convert, exclude: Sequence[str] = ()) -> Iterator[Any]:
    """What `convert` makes of each row at a path, and `Skipped` for what is left out."""
    selection = Selection(exclude=exclude)
    with about_tasks():
        for file in survey(path, selection, "task"):
            if isinstance(file, File):
                yield from reader.read(Extent(file), selection, convert)


def value_in(row: Record, field: str, setting: str) -> Any:
    """A field that must be there. `setting` is the task's, which names the field."""
    value = row.get(field)
    if value is not None and value == value:  # pandas writes a missing value as NaN.
        return value
    names = row.value if isinstance(row.value, dict) else ()
    if matching(field, names):
        raise BadRow(f"'{field}' is blank", "Fill it in")
    fault = f"there is no field '{field}'; the fields found are {listed(names)}"
    raise BadRow(fault, f"Name the field with task.{setting}=NAME")


def as_text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"{what} is {value!r:.60}, which isn't text")
    if (position := flaw_in(text := str(value))) is not None:
        raise BadRow(f"{what} holds the lone surrogate {text[position]!a}")
    return text


@dataclass(kw_only=True)
class FileTask(Task, Generic[Item]):
    path: LocalPath
    """A file, folder or pattern, in any format that the dataset `text` reads."""
    limit: Annotated[int, Field(ge=1)] | None = None
    """Use only this many items, from the start."""
    skip_bad: bool = False
    """Skip and count rows that can't be used, instead of stopping at the first."""
    exclude: Sequence[str] = ()
    """Leave out files and folders that match one of these."""
    format: Format = "auto"
    """How to read the files, as for `text`."""
    encoding: Encodings = None
    """For files that aren't UTF-8, as for `text`."""
    quoting: Quoting = "auto"
    """Whether quotation marks enclose the cells of CSV and TSV, as for `text`."""

    _advice: ClassVar[str]
    """What to do about a table that lacks the columns."""

    @abstractmethod
    def _fields(self) -> tuple[str, ...]:
        """Every field that `_parse` may read."""

    @abstractmethod
    def _parse(self, row: Record) -> Iterable[Item | Skipped]:
        """The items in a row. It may raise `BadRow`."""

    def _unit(self) -> Unit | None:
        """What makes one row of a file of plain text, if the task takes such files."""
        return None

    def load(self) -> None:
        self._items  # noqa: B018

    @cached_property
    def _items(self) -> list[Item]:
        return self._read(self.path, self.limit)

    def _read(self, path: str, limit: int | None) -> list[Item]:
        reader = Reader(
            fields=self._fields(),
            advice=self._advice,
            format=self.format,
            unit=self._unit(),
            encoding=self.encoding,
            quoting=self.quoting,
            skip_bad=self.skip_bad,
        )
        skipped: Counter[str] = Counter()

        def usable() -> Iterator[Item]:
            for found in read(str(path), reader, self._convert, self.exclude):
                if isinstance(found, Skipped):
                    skipped[found.reason] += 1
                else:
                    yield found

        items = list(islice(usable(), limit))
        for reason, count in skipped.items():
            log.warning(f"{printable(path)}: skipped {count:,} {reason}.")
        if not items:
            raise Refused(f"{printable(path)} holds nothing to score.")
        return items

    def _convert(self, row: Record) -> list[Item | Skipped]:
        if is_blank(row):
            return []
        try:
            return list(self._parse(row))
        except BadRow as error:
            return [row.bad(error.args[0], "rows that can't be scored", *error.args[1:])]
