"""A file's bytes as one stream, whatever compressed them and wherever they lie."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import IO, Any, TypeAlias

from treadle import Refused
from treadle_plugins.datasets.files import BLOCK, File, printable

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
HEAD_BYTES = 2**16
MOST_COMPRESSIONS = 3

Read: TypeAlias = Callable[[int], bytes]
"""Gives up to that many bytes, and none only at the end."""


def suffix_of(name: str) -> str:
    """The extension that tells the format, in lower case: `.csv` for `a.CSV.gz`."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix


@dataclass(frozen=True)
class Extent:
    """A whole file, or the lines of a plain one that begin within a range of bytes."""

    file: File
    span: tuple[int, int] | None = None

    def bounds(self) -> tuple[int, int]:
        if self.span is None:
            return 0, self.file.size
        with self.file.path.open("rb") as stream:
            start = _line_start(stream, *self.span)
            if start == self.span[1]:
                return start, start
            return start, _line_start(stream, self.span[1], self.file.size)

    def lines_before(self) -> int:
        count, left = 0, self.bounds()[0]
        with self.file.path.open("rb") as stream:
            while block := stream.read(min(left, BLOCK)):
                count, left = count + block.count(b"\n"), left - len(block)
        return count


def _line_start(stream: IO[bytes], position: int, limit: int) -> int:
    """Where the first line at or after `position` begins, or `limit` if none does before it."""
    if position == 0:
        return 0
    stream.seek(position - 1)
    while stream.tell() < limit and (block := stream.readline(BLOCK)):
        if block.endswith(b"\n"):
            return min(stream.tell(), limit)
    return limit


class _Raw(io.RawIOBase):
    """The bytes of `first`, and then up to `size` more from `read`."""

    def __init__(self, first: bytes, read: Read, size: float) -> None:
        self._first = first
        self._read = read
        self._left = size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._first:
            block, self._first = self._first[: len(buffer)], self._first[len(buffer) :]
        else:
            block = self._read(int(min(len(buffer), self._left)))
            self._left -= len(block)
        buffer[: len(block)] = block
        return len(block)


def stream_of(read: Read, first: bytes = b"", size: float = float("inf")) -> IO[bytes]:
    return io.BufferedReader(_Raw(first, read, size), HEAD_BYTES)


@dataclass(frozen=True, kw_only=True)
class Source:
    """A file that is being read: from disk, from an archive or from the hub."""

    path: str
    """Where it is. A file in an archive has the path that it would have if that were a folder."""
    name: str
    """The end of `path`, below the folder that the user named."""
    named: bool
    """Whether the user named this very file."""
    stream: IO[bytes]
    size: int | None
    """The bytes in `stream`, unless they are being decompressed."""
    head: bytes = b""
    """The first bytes of the file, which tell its kind."""
    file: IO[bytes] | None = None
    """The same bytes as `stream`, if they can be read in any order."""
    extent: Extent | None = None

    def opened(self, meter: Callable[[Read], Read] | None = None) -> Source:
        """With its head read, and decompressed. `meter` watches what each layer expands to."""
        source = self
        for _ in range(MOST_COMPRESSIONS + 1):
            head = source.stream.read(HEAD_BYTES)
            stream = stream_of(source.stream.read, head)
            if (kind := compression_of(head)) is None:
                return replace(source, head=head, stream=stream)
            read = _decompressor(kind, stream)
            stream = stream_of(meter(read) if meter else read)
            source = replace(source, stream=stream, size=None, file=None)
        raise Refused(
            f"{printable(self.path)}: it is compressed more often than the limit of "
            f"{MOST_COMPRESSIONS} times. Decompress it first."
        )

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """For formats whose index is at the end. A stream is copied to a nameless file first."""
        if self.file is not None:
            self.file.seek(0)
            yield self.file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(self.stream, copy, BLOCK)
            copy.seek(0)
            yield copy


@contextmanager
def open_extent(extent: Extent) -> Iterator[Source]:
    file = extent.file
    with file.path.open("rb") as stream:
        source = Source(
            path=str(file.path),
            name=file.name or file.path.name,
            named=file.named,
            stream=stream,
            size=file.size,
            file=stream,
        ).opened()
        if extent.span is not None:
            start, stop = extent.bounds()
            stream.seek(start)
            lines = stream_of(stream.read, size=stop - start)
            source = replace(source, stream=lines, size=stop - start, extent=extent)
        yield source


def compression_of(head: bytes) -> str | None:
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        return "zstd"
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bz2"
    if head.startswith(b"\xfd7zXZ\0"):
        return "xz"
    return "gzip" if head.startswith(b"\x1f\x8b") else None


def _decompressor(kind: str, stream: IO[bytes]) -> Read:
    if kind == "zstd":
        import pyarrow

        read: Read = pyarrow.CompressedInputStream(stream, "zstd").read
        return read
    if kind == "gzip":
        return gzip.GzipFile(fileobj=stream).read
    return _Streams(kind, stream).read


class _Streams:
    """The streams of a bzip2 or xz file, one after another.

    `bz2.open` and `lzma.open` take a stream that starts badly for the end of the file, and so they
    do the zeros that xz allows between streams.
    """

    def __init__(self, kind: str, source: IO[bytes]) -> None:
        self._kind = kind
        self._source = source
        self._decompressor = self._fresh()

    def _fresh(self) -> bz2.BZ2Decompressor | lzma.LZMADecompressor:
        if self._kind == "bz2":
            return bz2.BZ2Decompressor()
        return lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def read(self, size: int) -> bytes:
        while size:
            data = b""
            if self._decompressor.eof:
                if not (data := self._after_padding(self._decompressor.unused_data)):
                    break
                self._decompressor = self._fresh()
            elif self._decompressor.needs_input and not (data := self._source.read(HEAD_BYTES)):
                raise EOFError("it ends inside a compressed stream")
            if block := self._decompressor.decompress(data, size):
                return block
        return b""

    def _after_padding(self, data: bytes) -> bytes:
        """The start of the next stream, or nothing at the end of the file."""
        data = data or self._source.read(HEAD_BYTES)
        while self._kind == "xz" and data.startswith(b"\0"):
            data = data.lstrip(b"\0") or self._source.read(HEAD_BYTES)
        return data
