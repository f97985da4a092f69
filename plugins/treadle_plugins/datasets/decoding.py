"""Turns a file's bytes into lines of text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO

from treadle.data import MAX_DOCUMENT_BYTES
from treadle_plugins.datasets.files import BLOCK, File

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
HEAD_BYTES = 2**16

_IN_MEMORY = 2**24
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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


class _Limited(io.RawIOBase):
    def __init__(self, stream: Any, size: float) -> None:
        self._stream = stream
        self._left = size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._stream.read(int(min(len(buffer), self._left)))
        buffer[: len(block)] = block
        self._left -= len(block)
        return len(block)


def compression_of(head: bytes) -> str | None:
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        return "zstd"
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bz2"
    if head.startswith(b"\xfd7zXZ\0"):
        return "xz"
    return "gzip" if head.startswith(b"\x1f\x8b") else None


def is_compressed(path: Path) -> bool:
    with path.open("rb") as stream:
        return compression_of(stream.read(10)) is not None


@contextmanager
def open_bytes(extent: Extent) -> Iterator[io.BufferedReader]:
    with ExitStack() as stack:
        raw = stack.enter_context(extent.file.path.open("rb", buffering=0))
        kind = compression_of(raw.read(10))
        start, stop = extent.bounds()
        raw.seek(start)
        stream: Any = raw
        if kind == "zstd":
            import pyarrow

            stream = stack.enter_context(pyarrow.CompressedInputStream(raw, "zstd"))
        elif kind is not None:
            openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
            stream = stack.enter_context(openers[kind](raw))
        size = float("inf") if kind else stop - start
        yield io.BufferedReader(_Limited(stream, size), HEAD_BYTES)


def encoding_of(head: bytes, declared: str | None) -> str:
    """A byte-order mark outranks what the user declared, which outranks a guess."""
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    if declared and not head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig" if (name := codecs.lookup(declared).name) == "utf-8" else name
    even, odd = head[0:256:2], head[1:256:2]
    for zeros, letters, name in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) * 2 > len(zeros) > 0 and 0 not in letters:
            return name
    return "utf-8-sig"


def decoded(stream: IO[bytes], encoding: str) -> TextIO:
    """Every line end becomes `\\n`, and what isn't valid becomes a surrogate: see `flaw_in`."""
    wide = encoding.startswith(("utf-16", "utf-32"))
    return io.TextIOWrapper(stream, encoding, "surrogatepass" if wide else "surrogateescape")


def flaw_in(text: str) -> int | None:
    """The position of the first character that UTF-8 can't hold."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return error.start
    return None


def lines(stream: TextIO) -> Iterator[str | None]:
    """Each line, or None for one over the limit on documents. Such a line is never in memory."""
    while line := stream.readline(_IN_MEMORY):
        if len(line) < _IN_MEMORY or line.endswith("\n"):
            yield line
            continue
        with tempfile.TemporaryFile() as spool:
            while line and spool.tell() <= MAX_DOCUMENT_BYTES:
                spool.write(line.encode(errors="surrogatepass"))
                line = "" if line.endswith("\n") else stream.readline(BLOCK)
            if spool.tell() <= MAX_DOCUMENT_BYTES:
                spool.seek(0)
                yield spool.read().decode(errors="surrogatepass")
                continue
        yield None
        while line and not line.endswith("\n"):
            line = stream.readline(BLOCK)
