"""Reads CSV and TSV. A row that can't be read costs only its own first line."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, TextIO, TypeAlias

from treadle import Refused
from treadle.data import MAX_DOCUMENT_BYTES, Skipped
from treadle_plugins.datasets.decoding import LINE_ENDS, is_too_large, lines
from treadle_plugins.datasets.rows import Record, Row, Rows, matching

Quoting: TypeAlias = Literal["auto", "standard", "backslash", "none"]

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\ud800"  # For a file of one column. No valid text holds it.
_LINES_ABOVE_HEADER = 20
_MALFORMED = "malformed rows"
_LINE_END = re.compile(r"\r\n?|\n")
_NO_QUOTING = "If quotation marks are just text in this file, say data.quoting=none"
_BACKSLASH = "If \\\" stands for a quotation mark, as in Spark's files, say data.quoting=backslash"
_QUOTE_OR_ESCAPE = re.compile(r'"|\\["\\]')
_COLUMN_NAME = re.compile(r"[\w .:-]{0,40}")
_ROWS_SAMPLED = 20


@dataclass(frozen=True, kw_only=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    columns: dict[str, int]
    """Where each wanted field is, of those that the file has."""
    padded: bool
    """Whether a space follows each delimiter, and so is no part of the text."""
    rows_above: int

    def split(self, line: str) -> list[str]:
        """The cells of a line in which quotation marks are just text."""
        cells = line.rstrip("\r\n").split(self.delimiter)
        return [cell.lstrip(" ") for cell in cells] if self.padded else cells

    def fits(self, line: str) -> bool:
        """Whether a line could be a whole row by itself."""
        return line.count(self.delimiter) == len(self.names) - 1 or not line.strip()


def _cells(line: str, delimiter: str) -> list[str]:
    line = line[: 2**16].replace("\r", "")
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def looks_like_table(head: str, fields: Sequence[str]) -> bool:
    """Whether a file begins with a header that names a wanted field, and rows as wide as that."""
    first, _, rest = head.partition("\n")
    for delimiter in _DELIMITERS:
        names = _cells(first, delimiter)
        if len(names) < 2 or not all(map(_COLUMN_NAME.fullmatch, names)):
            continue
        if any(matching(field, names) is not None for field in fields):
            rows = filter(None, csv.reader(io.StringIO(rest), delimiter=delimiter))
            widths = [len(row) for row in islice(rows, _ROWS_SAMPLED)]
            return widths.count(len(names)) * 2 > len(widths)
    return False


def _with_standard_quotes(line: str, *, in_quotes: bool) -> str:
    r"""Inside quotation marks, Spark's `\"` becomes `""`, and its `\\` becomes one backslash."""

    def standard(found: re.Match[str]) -> str:
        nonlocal in_quotes
        if found[0] == '"':
            in_quotes = not in_quotes
        elif in_quotes:
            return '""' if found[0] == '\\"' else "\\"
        return found[0]

    return _QUOTE_OR_ESCAPE.sub(standard, line)


def _find_header(source: Iterator[str | None], rows: Rows) -> _Header | None:
    """The first line that names a wanted field. Only a title may stand above it."""
    above: dict[int, dict[str, list[str]]] = {}
    for number, line in enumerate(islice(source, _LINES_ABOVE_HEADER), 1):
        readings = {each: _cells(line or "", each) for each in _DELIMITERS}
        for delimiter, names in readings.items():
            found = {field: matching(field, names) for field in rows.fields}
            wanted = {field: name for field, name in found.items() if name is not None}
            if not wanted:
                continue
            _refuse_rows_above(above, readings, number, rows)
            spaced = (line or "").count(f"{delimiter} ") == len(names) - 1 > 0
            return _Header(
                line=number,
                delimiter=delimiter if len(names) > 1 else _NO_DELIMITER,
                names=names,
                columns={field: names.index(name) for field, name in wanted.items()},
                padded=spaced and all(name == name.strip() for name in wanted.values()),
                rows_above=len(above),
            )
        widest = max(readings.values(), key=len)
        if any(widest) and not widest[0].startswith("sep="):
            above[number] = readings
    if above:
        first_line = max(above[min(above)].values(), key=len)
        raise rows.no_column(first_line)
    if any(line is None or line.strip() for line in source):
        raise Refused(
            f"{rows.where(1)}: the first {_LINES_ABOVE_HEADER} lines are empty. Delete them, so "
            "that the file begins with its header."
        )
    return None


def _refuse_rows_above(
    above: dict[int, dict[str, list[str]]], header: dict[str, list[str]], line: int, rows: Rows
) -> None:
    """A line with the header's shape is no title. The "header" may be a row that says `text`."""
    delimiter = max(header, key=lambda each: len(header[each]))
    width = len(header[delimiter])
    for number, readings in above.items():
        cells = readings[delimiter]
        if width == 1 or (len(cells) == width and sum(map(bool, cells)) > 1):
            raise Refused(
                f"{rows.where(number)}: this looks like a row, but the first line that could be "
                f"the header is line {line}. If the file has no header, add one as its first "
                "line. Otherwise delete the lines above the header."
            )


def _quoting_in(head: str, header: _Header) -> Quoting:
    """What the start of a file shows of its quoting, or `auto` if nothing.

    Files with tabs or with one column often quote nothing. Other files follow the standard.
    """
    if header.delimiter not in ("\t", _NO_DELIMITER):
        return "standard"
    tab = header.delimiter
    cell = re.compile(rf'("(?:[^"]|"")*+")(?=[{tab}\n]|\Z)|"(?:[^"]|"")*+\Z|([^{tab}\n]+)')
    shown: Quoting = "auto"
    for quoted, plain in cell.findall(_LINE_END.sub("\n", head)):
        whole_rows = quoted.count(tab) == quoted.count("\n") * (len(header.names) - 1)
        if '""' in quoted[1:-1] or not whole_rows:
            return "standard"
        if '"' in plain and not header.padded:
            shown = "none"
    return shown


class _Body:
    """The rows below the header."""

    def __init__(
        self, source: Iterator[str | None], header: _Header, rows: Rows, asked: Quoting, head: str
    ) -> None:
        self._source = source
        self._again: deque[str] = deque()
        self._header = header
        self._rows = rows
        self._quoting = _quoting_in(head, header) if asked == "auto" else asked
        # Where all line ends are alike, those inside cells are the file's and not the text's.
        ends = set(_LINE_END.findall(head.removesuffix("\r")))
        self._line_end = ends.pop() if len(ends) == 1 else "\n"
        self._number = header.line

    def _next_line(self) -> str | None:
        """Empty at the end, and None for a line over the limit."""
        return self._again.popleft() if self._again else next(self._source, "")

    def __iter__(self) -> Iterator[Row]:
        while (line := self._next_line()) != "":
            number = self._number = self._number + 1
            if line is None:
                yield self._rows.too_large(number)
            elif line.strip():
                taken = [self._without_mark(line)]
                cells = self._cells(taken, number)
                self._number += len(taken) - 1
                yield cells if isinstance(cells, Skipped) else self._row(cells, taken[-1], number)

    def _without_mark(self, line: str) -> str:
        """In files joined by `cat`, a byte-order mark may stand before each file's header."""
        if line.startswith("\ufeff") and self._is_header(_cells(line[1:], self._header.delimiter)):
            return line[1:]
        return line

    def _is_header(self, cells: list[str]) -> bool:
        """Whether these are the names of the columns, in any order."""
        return sorted(cells) == sorted(self._header.names)

    def _cells(self, taken: list[str], number: int) -> list[str] | Skipped:
        """The cells of the row that begins with the line in `taken`, which gains its others."""
        header, line = self._header, taken[0]
        plain = header.split(line)
        if self._quoting == "none" or '"' not in line:
            return plain
        may_be_text = self._quoting == "auto" and header.delimiter == "\t"
        record = csv.reader(
            self._continued(taken, number),
            delimiter=header.delimiter,
            strict=True,
            skipinitialspace=header.padded,
        )
        try:
            cells = next(record)
        except csv.Error as error:
            is_text = may_be_text and line.endswith(LINE_ENDS) and all(map(header.fits, taken))
            has_escapes = self._quoting != "backslash" and any('\\"' in each for each in taken)
            other_way = _BACKSLASH if has_escapes else _NO_QUOTING
            if "end of data" in str(error):
                if not is_text:
                    raise self._never_closed(number, other_way) from None
            elif self._quoting == "auto" and len(taken) == 1 and header.fits(line):
                is_text = True  # As in: "Hello," she said.
            self._again.extendleft(reversed(taken[1:]))
            del taken[1:]
            if is_text:
                return plain
            fix = f"Mend it. {other_way}"
            return self._rows.bad(number, f"a stray quote ({error})", _MALFORMED, fix)
        if may_be_text and any('"' in cell for cell in cells if cell not in plain):
            self._quoting = "standard"  # Only a writer that quotes would double a quote.
        elif may_be_text and len(taken) > 1 and all(map(header.fits, taken)):
            raise Refused(
                f"{self._rows.where(number)}: a quote opens here and closes {len(taken) - 1} "
                "line(s) below, and each of these lines could also be a row by itself. "
                f"{_NO_QUOTING}. If they enclose one cell, say data.quoting=standard."
            )
        return cells

    def _continued(self, taken: list[str], number: int) -> Iterator[str]:
        escaped = self._quoting == "backslash"
        yield _with_standard_quotes(taken[0], in_quotes=False) if escaped else taken[0]
        size = len(taken[0])
        while (line := self._next_line()) != "":
            if line is None or is_too_large(size := size + len(line)):
                limit = f" within the limit of {MAX_DOCUMENT_BYTES // 10**6} MB"
                raise self._never_closed(number, _NO_QUOTING, limit)
            taken.append(line)
            yield _with_standard_quotes(line, in_quotes=True) if escaped else line

    def _never_closed(self, number: int, other_way: str, within: str = "") -> Refused:
        return Refused(
            f"{self._rows.where(number)}: a quote is never closed{within}. Close it, or copy the "
            f"file again if it is cut short. {other_way}."
        )

    def _row(self, cells: list[str], last_line: str, number: int) -> Row:
        header, rows = self._header, self._rows
        if self._is_header(cells):  # The next of several joined files may have another order.
            columns = {field: cells.index(header.names[at]) for field, at in header.columns.items()}
            self._header = replace(header, names=cells, columns=columns)
            return Skipped("rows that repeat the header")
        if len(cells) != len(header.names):
            fault = f"the row has {len(cells)} cells, and the header has {len(header.names)}"
            if any(map(str.strip, cells[len(header.names) :])):
                fix = f"Quote text that holds {header.delimiter!r}"
                if number == header.line + 1:
                    fix += ", name every column in the header (R leaves out that of row names)"
                return rows.bad(number, fault, _MALFORMED, fix)
            # Some writers leave out empty cells at the end, so those alone may be missing.
            if any(map(str.strip, header.names[len(cells) :])):
                if not last_line.endswith(LINE_ENDS):
                    fix = "The file ends in mid-row: copy it again"
                    return rows.bad(number, fault, _MALFORMED, fix)
                if len(cells) - 1 <= max(header.columns.values()):
                    fix = "Quote text that holds a line break, give the row all its cells"
                    return rows.bad(number, fault, _MALFORMED, fix)
        values = {field: cells[column] for field, column in header.columns.items()}
        for field, value in values.items():
            if skipped := rows.unreadable(number, value):
                return skipped
            values[field] = value.replace(self._line_end, "\n")
        return Record(values, number, rows)


def read_delimited(stream: TextIO, rows: Rows, head: str, quoting: Quoting) -> Iterator[Row]:
    """`head` is the start of the file. `stream` must leave the line ends inside cells alone."""
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    source = lines(stream)
    if (header := _find_header(source, rows)) is None:
        return
    yield from [Skipped("lines above a header")] * header.rows_above
    yield from _Body(source, header, rows, quoting, head)
