"""What every reader does with a row: find its text, or say what is wrong with it and where."""

from collections.abc import Iterable, Mapping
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


def _lookup(row: Mapping[str, Any], field: str) -> Any:
    if (name := matching(field, row)) is not None:
        return row[name]
    outer, dot, inner = field.partition(".")
    if dot and (name := matching(outer, row)) is not None:
        if isinstance(row[name], Mapping):
            return _lookup(row[name], inner)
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

    def document(self, number: int, row: Any) -> Document:
        """The text of a row, which is a record or the text itself."""
        value = row
        if isinstance(row, dict):
            value = row[self.field] if self.field in row else _lookup(row, self.field)
        if isinstance(value, str):
            if (position := flaw_in(value)) is None:
                return value
            fault = f"the text holds the lone surrogate {value[position]!a}"
            return self.bad(number, fault, "rows that aren't valid Unicode")
        if value is None or value != value:  # pandas writes a missing value as NaN.
            return None
        fix = "Name the field that holds the text with data.field=NAME"
        if value is _ABSENT:
            return self.bad(number, self.missing(row), f"rows with no field '{self.field}'", fix)
        fault = f"expected text but found the {type(value).__name__} {value!r:.60}"
        return self.bad(number, fault, "rows whose value isn't text", fix)
