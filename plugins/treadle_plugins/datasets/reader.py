"""Works out what kind of file it has, and reads its documents."""

import json
import lzma
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TextIO, TypeAlias

from treadle import Refused
from treadle.data import MAX_DOCUMENT_BYTES, Document, Skipped
from treadle_plugins.datasets import decoding, json_files, table_files
from treadle_plugins.datasets.decoding import COMPRESSED_SUFFIXES, HEAD_BYTES, Extent
from treadle_plugins.datasets.files import BLOCK, File
from treadle_plugins.datasets.rows import Rows, matching

Format: TypeAlias = Literal["auto", "json", "csv", "parquet", "text"]
Unit: TypeAlias = Literal["file", "paragraph", "line"]

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}


def suffix_of(path: Path) -> str:
    """The extension that tells the format, in lower case."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSED_SUFFIXES else suffix


@dataclass(frozen=True, kw_only=True)
class Reader:
    """The settings of `Text` that decide which documents a file holds."""

    field: str
    format: Format
    unit: Unit
    encoding: str | None
    skip_bad: bool

    def can_divide(self, file: File) -> bool:
        """Whether the file can be read from the start of any line."""
        if not os.access(file.path, os.R_OK) or decoding.is_compressed(file.path):
            return False
        kind, encoding = self._identify(file)
        by_line = kind == "jsonl" or (kind == "text" and self.unit == "line")
        return by_line and encoding == "utf-8-sig"

    def read(self, extent: Extent) -> Iterator[Document]:
        try:
            yield from self._read(extent)
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            raise Refused(
                f"{extent.file.path}: can't be read to its end ({error}). If it is damaged or cut "
                "short, fetch it again or leave it out with data.exclude."
            ) from None
        finally:  # A file that is being written may well look broken.
            extent.file.confirm_unchanged()

    def _read(self, extent: Extent) -> Iterator[Document]:
        file = extent.file
        kind, encoding = self._identify(file)
        rows = Rows(source=str(file.path), field=self.field, skip_bad=self.skip_bad, extent=extent)
        if kind == "binary":
            if file.named:
                raise Refused(
                    f"{file.path}: this is not text, JSON, CSV or Parquet. Unpack or convert it; "
                    "for .bin and .idx files of tokens, use data=megatron."
                )
            yield Skipped("binary files")
        elif kind == "parquet":
            yield from table_files.read_parquet(file.path, replace(rows, counted_as="row"))
        else:
            read = {
                "jsonl": json_files.read_lines,
                "json": json_files.read_values,
                "csv": table_files.read_delimited,
                "text": _whole if self.unit == "file" else self._cut,
            }[kind]
            try:
                with decoding.open_bytes(extent) as stream:
                    yield from read(decoding.decoded(stream, encoding), rows)
            except Refused as error:
                if file.named or kind == "text":
                    raise
                raise Refused(
                    f"{error} If the file holds no records, leave it out with data.exclude=NAME, "
                    "or read every file as plain text with data.format=text."
                ) from None

    def _identify(self, file: File) -> tuple[str, str]:
        """The kind of file and its encoding."""
        with decoding.open_bytes(Extent(file)) as stream:
            raw = stream.read(HEAD_BYTES)
        encoding = decoding.encoding_of(raw, self.encoding)
        head = raw.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
        if head.startswith("version https://git-lfs.github.com/spec/"):
            raise Refused(f"{file.path}: this is only a Git LFS pointer. Run `git lfs pull`.")
        kind = _FORMATS.get(suffix_of(file.path)) if self.format == "auto" else self.format
        if kind is None and raw.startswith(b"PAR1\x15"):
            kind = "parquet"
        elif kind in (None, "text") and ("\0" in head[:8192] or raw.startswith(b"%PDF-")):
            kind = "binary"
        elif kind is None:
            kind = "json" if self._begins_with_record(head) else "text"
        if kind == "json" and json_files.is_one_per_line(head):
            kind = "jsonl"
        return kind, encoding

    def _begins_with_record(self, head: str) -> bool:
        first, newline, _ = head.lstrip().partition("\n")
        if not first.startswith('{"'):
            return False
        try:
            return matching(self.field, json.loads(first)) is not None
        except (ValueError, RecursionError):
            return not newline and f'"{self.field}":' in first

    def _cut(self, stream: TextIO, rows: Rows) -> Iterator[Document]:
        """Each line, or each run of lines between blank ones, without its last line end."""
        held: list[str] = []
        size = first = 0

        def finish() -> Iterator[Document]:
            if held and size <= MAX_DOCUMENT_BYTES:
                text = "".join(held).removesuffix("\n")
                yield rows.undecodable(first, text) or text
            held.clear()

        for number, line in enumerate(decoding.lines(stream), 1):
            if not held:
                size, first = 0, number
            blank = line is not None and line.isspace()
            if not blank and size <= MAX_DOCUMENT_BYTES:
                held.append(line or "")
                size += MAX_DOCUMENT_BYTES + 1 if line is None else len(line)
                if size > MAX_DOCUMENT_BYTES:
                    yield rows.too_large(first)
            if blank or self.unit == "line":
                yield from finish()
        yield from finish()


def _whole(stream: TextIO, rows: Rows) -> Iterator[Document]:
    assert rows.extent is not None
    size = rows.extent.file.size
    if size > BLOCK // 16 and decoding.is_compressed(rows.extent.file.path):
        with decoding.open_bytes(rows.extent) as unpacked:
            size = 0
            while size <= MAX_DOCUMENT_BYTES and (block := unpacked.read(BLOCK)):
                size += len(block)
    if size > MAX_DOCUMENT_BYTES:
        yield rows.too_large(1, "Cut it with data.unit=paragraph or data.unit=line")
    else:
        text = stream.read()
        yield rows.undecodable(1, text) or text
