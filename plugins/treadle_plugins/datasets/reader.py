"""Reads the records of a file in any format. Datasets then pick the fields that they need."""

import errno
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from treadle import Refused
from treadle.data import Skipped, document_room
from treadle_plugins.datasets import csv_files, json_files, saved_datasets, table_files, text_files
from treadle_plugins.datasets.archives import Allowance, members
from treadle_plugins.datasets.csv_files import Quoting
from treadle_plugins.datasets.decoding import (
    UTF_8,
    Encodings,
    NoRoomError,
    declared_for,
    decoded,
    encoding_of,
)
from treadle_plugins.datasets.files import File, Selection, printable
from treadle_plugins.datasets.formats import Format, identify, is_text_but_for_nul
from treadle_plugins.datasets.rows import Convert, Record, Row, Rows
from treadle_plugins.datasets.streams import Extent, Source, open_extent, suffix_of
from treadle_plugins.datasets.text_files import Unit

__all__ = ["VERSION", "Format", "Quoting", "Reader", "Unit", "converted"]

VERSION = 3
"""Part of every cache key. Raise it when a reader would find other records in the same file."""

_DAMAGE = (
    OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, tarfile.TarError,
    zipfile.BadZipFile,
)  # fmt: skip
_SPREADSHEETS = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")
_FIRST_PIECE = re.compile(r"\.(gz|zst|bz2|xz|zip|tar|tgz)[._-]?(part[._-]?)?(aa+|0+1?)$")
"""The name that `split` or 7-Zip gives to the first piece of a packed file."""


def converted(rows: Iterable[Row], convert: Convert) -> Iterator[Any]:
    """What `convert` makes of each record, with the skipped rows in their places."""
    for row in rows:
        if isinstance(row, Record):
            yield from convert(row)
        else:
            yield row


@dataclass(frozen=True, kw_only=True)
class Reader:
    """The settings that decide which records a file holds."""

    fields: tuple[str, ...]
    """Every field that may be used. Tables give only these, and must have at least one."""
    advice: str = ""
    """What to do about a table that has none."""
    format: Format = "auto"
    unit: Unit | None = None
    """What makes one record of plain text. With None, such files hold no records."""
    encoding: Encodings = None
    quoting: Quoting = "auto"
    skip_bad: bool = False

    def can_divide(self, file: File) -> bool:
        """Whether the file can be read from the start of any line."""
        if not os.access(file.path, os.R_OK):
            return False
        with _explained(str(file.path)), open_extent(Extent(file)) as source:
            if source.size is None:
                return False
            kind, encoding, _ = self._identify(source)
        by_line = kind == "jsonl" or (kind == "text" and self.unit == "line")
        return by_line and encoding == UTF_8

    def read(self, extent: Extent, selection: Selection, convert: Convert) -> Iterator[Any]:
        """What `convert` makes of a file on disk. `selection` chooses inside archives."""
        file = extent.file
        allowance = Allowance.of(str(file.path), file.size)
        leave = "" if file.named else _how_to_leave(file.name, selection)
        try:
            with _explained(str(file.path), leave, extent), open_extent(extent) as source:
                yield from self._read(source, selection, convert, allowance)
        finally:  # A file that is being written may well look broken.
            file.confirm_unchanged()

    def read_source(self, source: Source, convert: Convert) -> Iterator[Any]:
        """Likewise for a file that is open already."""
        with _explained(source.path):
            allowance = Allowance.of(source.path, source.size or 0)
            yield from self._read(source.opened(), Selection(), convert, allowance)

    def rows_of(self, source: str) -> Rows:
        """For records that another library reads."""
        return Rows(
            source=source,
            fields=self.fields,
            advice=self.advice,
            skip_bad=self.skip_bad,
            counted_as="row",
        )

    def _read(
        self, source: Source, selection: Selection, convert: Convert, allowance: Allowance
    ) -> Iterator[Any]:
        kind = None
        try:
            kind, encoding, head = self._identify(source)
            if kind not in ("zip", "tar"):
                yield from converted(self._rows(source, kind, encoding, head), convert)
                return
        except Refused as error:
            raise Refused(f"{error}{self._other_ways(source, kind, selection)}") from None
        inside = selection.within(source.name)
        for member in members(source, kind, inside, allowance):
            if isinstance(member, Skipped):
                yield member
                continue
            with _explained(member.path, _how_to_leave(member.name, inside)):
                opened = member.opened(allowance.metered)
                if self.format != "text" and saved_datasets.is_metadata(opened.path, opened.head):
                    raise Refused(
                        f"{printable(source.path)}: it holds a folder from `save_to_disk`, whose "
                        "splits can't be told apart in an archive. Unpack it and name the folder."
                    )
                yield from self._read(opened, inside, convert, allowance)

    def _identify(self, source: Source) -> tuple[str, str, str]:
        """The kind of file, its encoding and its first characters."""
        encoding = encoding_of(source.head, declared_for(source.path, self.encoding))
        head = source.head.decode(encoding, "replace")
        return identify(source, head, self.format, self.fields), encoding, head

    def _rows(self, source: Source, kind: str, encoding: str, head: str) -> Iterator[Row]:
        if kind in ("parquet", "arrow"):
            return self._table(source, kind)
        rows = replace(
            self.rows_of(source.path),
            counted_as="line",
            extent=source.extent,
            name=source.name,
            encoding=encoding,
            encodings=self.encoding,
        )
        if kind == "csv":
            text = decoded(source.stream, encoding, newline="")
            return csv_files.read_delimited(text, rows, head, self.quoting)
        text = decoded(source.stream, encoding)
        if kind == "jsonl":
            return json_files.read_lines(text, rows)
        if kind == "json":
            return json_files.read_values(text, rows)
        if kind == "binary" and not (source.named and is_text_but_for_nul(head)):
            return iter([_binary(source, head)])
        if self.unit == "file":
            return text_files.read_whole(text, rows, source.size)
        if self.unit == "paragraph":
            return text_files.read_paragraphs(text, rows)
        if self.unit == "line":
            return text_files.read_lines(text, rows)
        if source.named:
            raise Refused(
                f"{printable(source.path)}: this is plain text, which holds no records. If it is "
                "JSON or CSV, say so with data.format=json or data.format=csv."
            )
        return iter([Skipped("files of plain text")])

    def _table(self, source: Source, kind: str) -> Iterator[Row]:
        read = table_files.read_parquet if kind == "parquet" else table_files.read_arrow
        with source.seekable() as file:
            yield from read(file, self.rows_of(source.path))

    def _other_ways(self, source: Source, kind: str | None, selection: Selection) -> str:
        """More advice for a file that may never have been meant as records."""
        advice = "" if source.named or kind == "text" else _how_to_leave(source.name, selection)
        suffix = suffix_of(source.path)
        if kind in ("json", "jsonl"):
            guessed = not source.named or "json" not in suffix
        else:
            guessed = kind == "csv" and suffix not in (".csv", ".tsv")
        if guessed and self.unit and self.format == "auto":
            advice += " To read every file as plain text, add data.format=text."
        return advice


def _how_to_leave(name: str, selection: Selection) -> str:
    """A file of a dataset on the hub has no name that `exclude` could match."""
    return f" To leave the file out, add {selection.excluding(name)}." if name else ""


def _binary(source: Source, head: str) -> Skipped:
    if not source.named:
        return Skipped(
            "text files with a NUL byte" if is_text_but_for_nul(head) else "binary files"
        )
    advice = "Convert it to one of those"
    if suffix_of(source.path) in _SPREADSHEETS:
        advice = "Save the spreadsheet as CSV"
    elif suffix_of(source.path) in (".bin", ".idx", ".npy"):
        advice = "For token ids use data=tokens, or data=megatron if there is an .idx file"
    elif suffix_of(source.path) == ".txt":
        advice = "If it is UTF-16 without a byte-order mark, say data.encoding=utf-16-le"
    raise Refused(
        f"{printable(source.path)}: this is not text, JSON, CSV, Parquet or Arrow, nor a zip or "
        f"tar archive. {advice}."
    )


@contextmanager
def _explained(path: str, how_to_leave: str = "", extent: Extent | None = None) -> Iterator[None]:
    """Turn what goes wrong below the level of rows into a refusal that names the file."""
    try:
        yield
    except (NoRoomError, MemoryError) as error:
        where = printable(path)
        if isinstance(error, NoRoomError) and error.line:
            where += f", line {error.line + (extent.lines_before() if extent else 0)}"
        raise Refused(
            f"{where}: the document is larger than the limit of "
            f"{document_room() // 10**6} MB that the memory of this process sets. Cut it into "
            "several (for plain text, data.unit=paragraph does), or prepare with more memory."
        ) from None
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise Refused(f"{printable(path)}: can't be read: {error.strerror}.") from None
        advice = f"It is damaged or cut short: fetch it again.{how_to_leave}"
        if _FIRST_PIECE.search(path):
            advice = (
                "If it is the first of several pieces, join them with `cat` and name the result."
            )
        raise Refused(
            f"{printable(path)}: can't be read to its end ({printable(str(error))}). {advice}"
        ) from None
