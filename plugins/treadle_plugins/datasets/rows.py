"""What every reader yields: records that know their file and row, and rows that are skipped."""

import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from treadle import Refused
from treadle.data import MAX_DOCUMENT_BYTES, Skipped
from treadle_plugins.datasets.decoding import UTF_8, Encodings, flaw_in
from treadle_plugins.datasets.files import pattern_for, printable
from treadle_plugins.datasets.streams import Extent

INVALID_TEXT = "rows that aren't valid Unicode"


def matching(field: str, names: Iterable[str]) -> str | None:
    """The name that is `field`, or failing that differs only in case and surrounding space."""
    names = list(names)
    if field in names:
        return field
    wanted = field.strip().casefold()
    return next((name for name in names if name.strip().casefold() == wanted), None)


def listed(names: Iterable[str]) -> str:
    shown = [f"{name:.40}" for name in names]
    return ", ".join(map(repr, shown[:30])) + (", ..." if len(shown) > 30 else "") or "none"


@dataclass(frozen=True, kw_only=True)
class Rows:
    """The rows of one source, and what to say about those that can't be read."""

    source: str
    fields: tuple[str, ...]
    """The fields that are wanted. A table must have at least one."""
    advice: str
    """What to do if it has none."""
    skip_bad: bool
    counted_as: str = "line"
    extent: Extent | None = None
    name: str = ""
    """What a pattern would call the file, or nothing if its encoding can't be named."""
    encoding: str = UTF_8
    encodings: Encodings = None

    def where(self, number: int) -> str:
        before = self.extent.lines_before() if self.extent else 0
        return f"{printable(self.source)}, {self.counted_as} {before + number}"

    def bad(self, number: int, fault: str, kind: str, fix: str = "Mend it") -> Skipped:
        """Refuse a row, or count it under `kind` if the user asked for that."""
        if self.skip_bad:
            return Skipped(kind)
        raise Refused(
            f"{self.where(number)}: {fault}. {fix}, or skip such rows with data.skip_bad=true."
        )

    def too_large(self, number: int, fix: str = "Cut it into several") -> Skipped:
        limit = f"{MAX_DOCUMENT_BYTES // 10**6} MB"
        fault = f"the document is larger than the limit of {limit}"
        return self.bad(number, fault, f"documents over {limit}", fix)

    def unreadable(self, number: int, text: str) -> Skipped | None:
        """Deal with any invalid bytes or NUL in `text`, which begins on line `number`."""
        if (position := flaw_in(text)) is not None:
            code = ord(text[position])
            encoding = "UTF-8" if self.encoding == UTF_8 else self.encoding
            fault = "a lone surrogate"
            if 0xDC80 <= code <= 0xDCFF:
                fault = f"invalid {encoding} (byte {code & 255:#x})"
            line = number + text.count("\n", 0, position)
            return self.bad(line, fault, INVALID_TEXT, self._recode())
        if (position := text.find("\0")) >= 0:
            fault = "a NUL byte, which is no part of text: the file may be damaged"
            line = number + text.count("\n", 0, position)
            return self.bad(line, fault, "rows with a NUL byte", "Remove it")
        return None

    def _recode(self) -> str:
        if not self.name:
            return "Save the file as UTF-8"
        named = dict(self.encodings) if isinstance(self.encodings, Mapping) else {}
        named[pattern_for(self.name)] = "latin-1" if self.encoding == "cp1252" else "cp1252"
        entries = ",".join(f"{pattern}:{encoding}" for pattern, encoding in named.items())
        override = shlex.quote(f"data.encoding={{{entries}}}")
        return f"Save the file as UTF-8, name its encoding as in {override} (for Western Europe)"

    def missing(self, names: Iterable[str]) -> str:
        wanted = " or ".join(f"'{field}'" for field in self.fields)
        return f"there is no field {wanted}; the fields found are {listed(names)}"

    def no_column(self, names: Iterable[str]) -> Refused:
        return Refused(f"{printable(self.source)}: {self.missing(names)}. {self.advice}")


@dataclass(slots=True)
class Record:
    """One row of a file."""

    value: Any
    """A dict, or whatever else a JSON row holds. Plain text is a string."""
    number: int
    rows: Rows

    def get(self, field: str) -> Any:
        """A field in any case, or None. `a.b` reaches into a nested object."""
        value = self.value
        while isinstance(value, dict):
            if (name := matching(field, value)) is not None:
                return value[name]
            outer, dot, field = field.partition(".")
            value = value[name] if dot and (name := matching(outer, value)) else None
        return None

    def where(self) -> str:
        return self.rows.where(self.number)

    def bad(self, fault: str, kind: str, fix: str = "Mend it") -> Skipped:
        """Refuse this row by its file and number, or under `skip_bad` count it as a `kind`."""
        return self.rows.bad(self.number, fault, kind, fix)


Row: TypeAlias = Record | Skipped
Convert: TypeAlias = Callable[[Record], Iterable[Any]]
"""Gives the documents that a dataset makes of a record, or `Skipped`."""


def places(
    read: Callable[[Convert], Iterable[Any]], convert: Convert, indices: Collection[int]
) -> dict[int, str]:
    """The file and row of the documents at `indices` among those that `read(convert)` gives."""
    origins = read(lambda record: [record for _ in convert(record)])
    needed = enumerate(islice(origins, max(indices) + 1))
    return {index: record.where() for index, record in needed if index in indices}
