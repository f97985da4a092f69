"""What every reader does with a row: find its text, or say what is wrong with it and where."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from treadle import Refused
from treadle.data import MAX_DOCUMENT_BYTES, Document, Skipped
from treadle_plugins.datasets.decoding import Extent, flaw_in

_ABSENT = object()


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


@dataclass(frozen=True)
class _Records:
    """A list inside a row, each item of which holds a document in `field`."""

    items: list[Any]
    field: str


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _nested_field(row: Mapping[str, Any], field: str) -> str | None:
    """A dotted name under which `field` lies one level down."""
    for outer, value in row.items():
        inner = value[0] if value and _is_records(value) else value
        if isinstance(inner, dict) and (name := matching(field, inner)):
            return f"{outer}.{name}"
    return None


def _lookup(row: Mapping[str, Any], field: str) -> Any:
    if (name := matching(field, row)) is not None:
        return row[name]
    outer, dot, inner = field.partition(".")
    if dot and (name := matching(outer, row)) is not None:
        if isinstance(row[name], Mapping):
            return _lookup(row[name], inner)
        if _is_records(row[name]):
            return _Records(row[name], inner)
        return None if row[name] is None else _ABSENT
    return _ABSENT


@dataclass(frozen=True, kw_only=True)
class Rows:
    """The rows of one source."""

    source: str
    field: str
    skip_bad: bool
    counted_as: str = "line"
    extent: Extent | None = None

    def where(self, number: int) -> str:
        before = self.extent.lines_before() if self.extent else 0
        return f"{self.source}, {self.counted_as} {before + number}"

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

    def undecodable(self, number: int, text: str) -> Skipped | None:
        """Deal with any invalid bytes in `text`, which begins on line `number`."""
        if (position := flaw_in(text)) is None:
            return None
        code = ord(text[position])
        escaped = 0xDC80 <= code <= 0xDCFF
        fault = f"invalid UTF-8 (byte {code & 255:#x})" if escaped else "a lone surrogate"
        fix = "Save the file as UTF-8, name its encoding as in data.encoding=cp1252"
        line = number + text.count("\n", 0, position)
        return self.bad(line, fault, "rows that aren't valid Unicode", fix)

    def missing(self, names: Iterable[str]) -> str:
        return f"there is no field '{self.field}'; the fields found are {listed(names)}"

    def documents(self, number: int, row: Any) -> Iterator[Document]:
        """The text of a record, or the row itself if it is text. A list of records has several."""
        return self._documents(number, row, self.field)

    def _documents(self, number: int, row: Any, field: str) -> Iterator[Document]:
        value = row
        if isinstance(row, dict):
            value = row[field] if field in row else _lookup(row, field)
        if isinstance(value, _Records):
            for item in value.items or [None]:
                yield from self._documents(number, item, value.field)
        elif value is _ABSENT:
            name = self.field.removesuffix(field) + (_nested_field(row, field) or "NAME")
            fix = f"Name the field that holds the text with {shlex.quote(f'data.field={name}')}"
            yield self.bad(number, self.missing(row), f"rows with no field '{self.field}'", fix)
        else:
            yield self.text(number, value)

    def text(self, number: int, value: Any) -> Document:
        """The document in a field's value."""
        if isinstance(value, str):
            if (position := flaw_in(value)) is None:
                return value
            fault = f"the text holds the lone surrogate {value[position]!a}"
            return self.bad(number, fault, "rows that aren't valid Unicode")
        if value is None or value != value:  # pandas writes a missing value as NaN.
            return None
        fault = f"expected text but found the {type(value).__name__} {value!r:.60}"
        fix = "Name the field that holds the text with data.field=NAME"
        return self.bad(number, fault, "rows whose value isn't text", fix)
