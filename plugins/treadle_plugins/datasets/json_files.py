"""Reads JSON Lines, and JSON arrays of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from treadle import Refused
from treadle.data import MAX_DOCUMENT_BYTES
from treadle_plugins.datasets.decoding import is_too_large, lines
from treadle_plugins.datasets.files import BLOCK
from treadle_plugins.datasets.rows import Record, Row, Rows

MOST_VALUES = 10**7
"""In one row. Each takes up to 200 bytes of memory, though it may take two in the file."""

_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string has only one meaning.
_CONTENT = re.compile(r"[^ \t\n\ufeff]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_PREAMBLE = re.compile(r"\A((//|#|```).*\n)+")  # Comments and fences, which are then refused.
_TOO_MANY = f"the row holds more values than the limit of {MOST_VALUES:,}"
_PADDING = " \t\n\ufeff\x1a"  # Files joined by `cat` keep their marks of start and end.


def is_one_per_line(head: str) -> bool:
    """Whether a file that begins so is JSON Lines, rather than an array or indented objects."""
    first, _, rest = _PREAMBLE.sub("", head.lstrip(_PADDING)).partition("\n")
    if first.startswith("["):
        return False
    return not (first.rstrip().endswith(("{", "[", ",")) and rest.lstrip()[:1] == '"')


def read_lines(stream: TextIO, rows: Rows) -> Iterator[Row]:
    for number, line in enumerate(lines(stream), 1):
        if line is None:
            yield rows.too_large(number)
        elif (not line.isascii() or "\0" in line) and (skipped := rows.unreadable(number, line)):
            yield skipped
        elif len(line) > MOST_VALUES and _has_too_many_values(line):
            yield rows.bad(number, _TOO_MANY, "rows with too many values", "Cut it into several")
        elif line := line.strip(_PADDING):
            try:
                row, end = _DECODER.raw_decode(line)
                if end < len(line):
                    raise json.JSONDecodeError("Extra data", line, end)
            except (ValueError, RecursionError) as error:
                yield rows.bad(number, _described(error), "rows of invalid JSON")
            else:
                yield Record(row, number, rows)


def _has_too_many_values(text: str) -> bool:
    """Counts the commas and opening brackets that are outside strings."""
    values = start = 0
    if sum(map(text.count, ",[{")) <= MOST_VALUES:
        return False
    for string in _STRING.finditer(text):
        values += sum(text.count(mark, start, string.start()) for mark in ",[{")
        start = string.end()
        if values > MOST_VALUES:
            return True
    return values + sum(text.count(mark, start) for mark in ",[{") > MOST_VALUES


def _described(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        return f"invalid JSON ({error.msg.removesuffix(' at')}, near {near!r})"
    return f"invalid JSON ({error})"


class _Cursor:
    """A position in a stream, of which only the value being read is in memory."""

    def __init__(self, stream: TextIO, rows: Rows) -> None:
        self._stream = stream
        self._rows = rows
        self._text = ""
        self._at = 0
        self.line = 1

    def _extend(self) -> bool:
        rest = self._text[self._at :]
        if is_too_large(len(rest)):
            limit = f"{MAX_DOCUMENT_BYTES // 10**6} MB"
            raise self.refusal(f"a value is larger than the limit of {limit}")
        if len(rest) > MOST_VALUES and _has_too_many_values(rest):
            raise self.refusal(_TOO_MANY)
        more = self._stream.read(max(BLOCK, min(len(rest) // 2, MAX_DOCUMENT_BYTES - len(rest))))
        if more:
            self._text, self._at = rest + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that isn't space, or nothing at the end."""
        while not (match := _CONTENT.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._extend():
                return ""
        self._move(match.start())
        return match.group()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[Any, str]:
        """The next value and its source text."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterm") or error.pos > len(self._text) - 16
                if not (cut_short and self._extend()):
                    self._move(error.pos)
                    raise self.refusal(_described(error)) from None
            except (ValueError, RecursionError) as error:
                raise self.refusal(_described(error)) from None
            else:
                source = self._text[self._at : end]
                self._move(end)
                return value, source

    def refusal(self, fault: str) -> Refused:
        return Refused(
            f"{self._rows.where(self.line)}: {fault}. Mend it: only in JSON Lines, with one object "
            "on each line, can reading go on after such a fault."
        )


def read_values(stream: TextIO, rows: Rows) -> Iterator[Row]:
    """The items of arrays, and values that follow one another."""
    cursor = _Cursor(stream, rows)

    def row() -> Row:
        line = cursor.line
        value, source = cursor.value()
        return rows.unreadable(line, source) or Record(value, line, rows)

    while cursor.peek():
        if not cursor.take("["):
            yield row()
            cursor.take(",")
            continue
        while not cursor.take("]"):
            yield row()
            if not cursor.take(",") and cursor.peek() != "]":
                raise cursor.refusal("invalid JSON (expected ',' or ']')")
