"""Turns a file's bytes into lines of text, in the encoding that it has or that the user named."""

import codecs
import io
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, TextIO, TypeAlias

from treadle.data import MAX_DOCUMENT_BYTES, document_room
from treadle_plugins.datasets.files import BLOCK, ends_like

Encodings: TypeAlias = str | Mapping[str, str] | None
"""One encoding for all files, or one for the files that match each pattern."""

UTF_8 = "utf-8-sig"
LINE_ENDS = ("\n", "\r")

_IN_MEMORY = 2**24
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class NoRoomError(Exception):
    """A document is within the limit, but too large for this process's memory."""

    def __init__(self, line: int | None = None) -> None:
        self.line = line


def declared_for(path: str, encodings: Encodings) -> str | None:
    """The encoding that the user named for a file. Of several patterns, the longest wins."""
    if not isinstance(encodings, Mapping):
        return encodings
    patterns = sorted(pattern for pattern in encodings if ends_like(path, pattern))
    return encodings[max(patterns, key=len)] if patterns else None


def encoding_of(head: bytes, declared: str | None) -> str:
    """A byte-order mark outranks what the user declared, which outranks UTF-16 without a mark."""
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    if declared and not head.startswith(codecs.BOM_UTF8):
        return UTF_8 if (name := codecs.lookup(declared).name) == "utf-8" else name
    even, odd = head[0:256:2], head[1:256:2]
    for zeros, letters, name in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) * 2 > len(zeros) > 0 and 0 not in letters:
            return name
    return UTF_8


def decoded(stream: IO[bytes], encoding: str, newline: str | None = None) -> TextIO:
    """What isn't valid becomes a surrogate, which `flaw_in` finds. `newline` is as for `open`."""
    wide = encoding.startswith(("utf-16", "utf-32"))
    errors = "surrogatepass" if wide else "surrogateescape"
    return io.TextIOWrapper(stream, encoding, errors, newline)


def flaw_in(text: str) -> int | None:
    """The position of the first character that UTF-8 can't hold."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return error.start
    return None


def is_too_large(size: int) -> bool:
    """Whether a document is over the limit. One that is only too large for memory is an error.

    Skipping that one would make the corpus depend on the machine.
    """
    if size > MAX_DOCUMENT_BYTES:
        return True
    if size > _IN_MEMORY and size > document_room():
        raise NoRoomError
    return False


def lines(stream: TextIO) -> Iterator[str | None]:
    """Each line, or None for one over the limit on documents. Such a line is never in memory."""
    ended = False

    def more() -> str:
        nonlocal ended
        block = "" if ended else stream.readline(BLOCK)
        ended = not block or block.endswith(LINE_ENDS)
        return block

    number = 0
    while line := stream.readline(_IN_MEMORY):
        number += 1
        if len(line) < _IN_MEMORY or line.endswith(LINE_ENDS):
            yield line
            continue
        ended = False
        try:
            yield _measured(line, more)
        except NoRoomError:
            raise NoRoomError(number) from None
        while more():
            pass


def whole(stream: TextIO) -> str | None:
    """All the text, or None if it is over the limit on documents."""
    start = stream.read(_IN_MEMORY)
    return start if len(start) < _IN_MEMORY else _measured(start, lambda: stream.read(BLOCK))


def _measured(block: str, more: Callable[[], str]) -> str | None:
    """A long text, which waits on disk until its size is known."""
    with tempfile.TemporaryFile() as spool:
        while block and spool.tell() <= MAX_DOCUMENT_BYTES:
            spool.write(block.encode(errors="surrogatepass"))
            block = more()
        if is_too_large(spool.tell()):
            return None
        spool.seek(0)
        return spool.read().decode(errors="surrogatepass")
