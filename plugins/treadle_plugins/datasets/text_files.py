"""Reads plain text as one document, or as paragraphs or lines."""

from collections.abc import Iterator
from typing import Literal, TextIO, TypeAlias

from treadle.data import MAX_DOCUMENT_BYTES
from treadle_plugins.datasets.decoding import is_too_large, lines, whole
from treadle_plugins.datasets.rows import Record, Row, Rows

Unit: TypeAlias = Literal["file", "paragraph", "line"]

_CUT_IT = "Cut it with data.unit=paragraph or data.unit=line"


def read_whole(stream: TextIO, rows: Rows, size: int | None) -> Iterator[Row]:
    """`size` is the file's, if that is known before reading it."""
    text = None if size is not None and is_too_large(size) else whole(stream)
    yield rows.too_large(1, _CUT_IT) if text is None else _record(text, 1, rows)


def read_lines(stream: TextIO, rows: Rows) -> Iterator[Row]:
    """Each line that isn't blank, without its end."""
    for number, line in enumerate(lines(stream), 1):
        if line is None:
            yield rows.too_large(number)
        elif not line.isspace():
            yield _record(line.removesuffix("\n"), number, rows)


def read_paragraphs(stream: TextIO, rows: Rows) -> Iterator[Row]:
    """Each run of lines between blank ones, without its last line end."""
    held: list[str] = []
    size = first = 0
    for number, line in enumerate(lines(stream), 1):
        if line is not None and line.isspace():
            if held:
                yield _record("".join(held).removesuffix("\n"), first, rows)
            held, size = [], 0
        elif size <= MAX_DOCUMENT_BYTES:
            first = first if size else number
            size += MAX_DOCUMENT_BYTES + 1 if line is None else len(line)
            held.append(line or "")
            if is_too_large(size):
                held = []
                yield rows.too_large(first)
    if held:
        yield _record("".join(held).removesuffix("\n"), first, rows)


def _record(text: str, number: int, rows: Rows) -> Row:
    return rows.unreadable(number, text) or Record(text, number, rows)
