"""Reads a column of CSV, TSV and Parquet files."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from treadle import Refused
from treadle.data import MAX_DOCUMENT_BYTES, Document
from treadle_plugins.datasets.decoding import lines
from treadle_plugins.datasets.files import BLOCK
from treadle_plugins.datasets.rows import Rows, matching

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\ud800"  # No valid text holds it.
_LINES_ABOVE_HEADER = 20
_QUOTE_THEN_MORE = re.compile(r'"(?:[^"]|"")*+".')
_CHOOSE = "Name the column that holds the text with data.field=NAME."


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    column: int
    padded: bool
    """Whether a space follows each delimiter, and so is no part of the text."""


def _header(source: Iterator[str | None], rows: Rows) -> _Header | None:
    seen: list[list[str]] = []
    for number, line in enumerate(islice(source, _LINES_ABOVE_HEADER), 1):
        readings = {each: _cells((line or "")[: 2**16], each) for each in _DELIMITERS}
        for delimiter, names in readings.items():
            if (name := matching(rows.field, names)) is not None:
                delimiter = delimiter if len(names) > 1 else _NO_DELIMITER
                padded = (line or "").count(f"{delimiter} ") == len(names) - 1 > 0
                padded = padded and name == name.strip()  # Otherwise the header is just untidy.
                return _Header(number, delimiter, names, names.index(name), padded)
        if any(names := max(readings.values(), key=len)) and names[0] != "sep=":
            seen.append(names)
    if not seen:
        return None
    raise Refused(f"{rows.source}: {rows.missing(seen[0])}. {_CHOOSE}")


def read_delimited(stream: TextIO, rows: Rows) -> Iterator[Document]:
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    source = lines(stream)
    if (header := _header(source, rows)) is None:
        return
    last, delimiter, names, column, padded = header

    def further() -> Iterator[str]:
        nonlocal last
        for line in source:
            last += 1
            if line is None:
                raise csv.Error("field larger than field limit")
            yield line

    for line in source:
        number = last = last + 1
        if line is None:
            yield rows.too_large(number)
            continue
        cells = line.removesuffix("\n").split(delimiter)
        if padded:
            cells = [cell.lstrip(" ") for cell in cells]
        # Many files with tabs or with one column quote nothing, so a quotation mark is just text.
        unquoted = delimiter in ("\t", _NO_DELIMITER) and any(map(_QUOTE_THEN_MORE.match, cells))
        if '"' in line and not (unquoted and len(cells) == len(names)):
            record = csv.reader(
                chain([line], further()), delimiter=delimiter, strict=True, skipinitialspace=padded
            )
            try:
                cells = next(record)
            except csv.Error as error:
                if "field limit" in str(error):
                    yield rows.too_large(number)
                elif "end of data" in str(error):  # Skipping would drop the rest of the file.
                    raise Refused(f"{rows.where(number)}: a quote is never closed.") from None
                else:
                    yield rows.bad(number, f"a stray quote ({error})", "malformed rows")
                continue
        if not line.strip() or cells == names:
            continue
        if len(cells) <= column or any(map(str.strip, cells[len(names) :])):
            fault = f"the row has {len(cells)} cells, and the header has {len(names)}"
            yield rows.bad(number, fault, "malformed rows", f"Quote text that holds {delimiter!r}")
        else:
            yield rows.undecodable(number, cells[column]) or cells[column]


def read_parquet(path: Path, rows: Rows) -> Iterator[Document]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=BLOCK, pre_buffer=False) as file:
            yield from _column(file, rows)
    except pyarrow.ArrowException as error:
        raise Refused(f"{path}: can't be read as Parquet ({error}). Fetch it again.") from None


def _column(file: Any, rows: Rows) -> Iterator[Document]:
    import pyarrow

    leaves = [file.schema.column(index).path for index in range(len(file.schema))]
    if (name := matching(rows.field, leaves)) is None:
        raise Refused(f"{rows.source}: {rows.missing(leaves)}. {_CHOOSE}")
    number = 0
    for index in range(file.num_row_groups):
        if not (count := file.metadata.row_group(index).num_rows):
            continue
        size = file.metadata.row_group(index).column(leaves.index(name)).total_uncompressed_size
        if size > count * MAX_DOCUMENT_BYTES:
            yield from [rows.too_large(number + 1)] * count
            number += count
            continue
        step = min(max(count * BLOCK // max(size, 1), 1), 1024)
        for batch in file.iter_batches(step, [index], [name], use_threads=False):
            table = pyarrow.Table.from_batches([batch])
            while pyarrow.types.is_struct(table.column(0).type):
                table = table.flatten()
            try:
                values = table.column(0).to_pylist()
            except UnicodeDecodeError:
                values = table.column(0).cast(pyarrow.large_binary()).to_pylist()
            for value in values:
                number += 1
                if not isinstance(value, bytes):
                    yield rows.text(number, value)
                    continue
                text = value.decode(errors="surrogateescape")
                yield rows.undecodable(number, text.replace("\n", " ")) or text
