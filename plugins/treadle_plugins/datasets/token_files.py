"""Reads files that hold nothing but token ids: nanoGPT's and llm.c's `.bin`, and `.npy`."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import Refused
from treadle_plugins.datasets.files import printable
from treadle_plugins.datasets.streams import compression_of
from treadle_plugins.datasets.token_index import read_ids

_LLMC_HEADER = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
"""By the header's first two numbers. The third counts the tokens."""
_LLMC_MARKS = range(20240101, 20241232)
"""Each of its formats begins with a date."""
_BLOCK_TOKENS = 2**20
_STRETCH_TOKENS = 2**14


@dataclass(frozen=True)
class IdFile:
    tokens: Path
    dtype: str
    header: int
    count: int
    end: int | None
    """The id that ends a document."""

    def paths(self) -> list[Path]:
        return [self.tokens]

    def settings(self) -> list[Any]:
        return [self.dtype, self.end]

    def documents(self) -> Iterator[tuple[int, NDArray[np.uint32]]]:
        """Cut after each end token. Where there is none for long, at regular distances."""
        position = 0
        while position < self.count:
            stop = min(position + _BLOCK_TOKENS, self.count)
            block = read_ids(self, position, stop).astype("<u4")
            ends = [] if self.end is None else (np.flatnonzero(block == self.end) + 1).tolist()
            ends = ends or [*range(_STRETCH_TOKENS, len(block), _STRETCH_TOKENS), len(block)]
            for first, last in pairwise([0, *ends]):
                yield position + first, block[first:last]
            position += ends[-1]


def id_file(path: Path, dtype: str | None, vocabulary: int, end: int | None) -> IdFile:
    """`dtype` is for a file without a header. None is the narrowest that holds `vocabulary`."""
    name = printable(path)
    try:
        with path.open("rb") as stream:
            head = stream.read(2**16)
    except OSError as error:
        raise Refused(f"{name}: can't be read: {error.strerror}.") from None
    _refuse_other_formats(name, head)
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    header, size = 0, path.stat().st_size
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        dtype, header, count = _npy_layout(path)
    elif (magic, version) in _LLMC_TYPES:
        dtype, header = _LLMC_TYPES[magic, version], _LLMC_HEADER
    elif magic in _LLMC_MARKS and 0 < version < 100:
        raise Refused(f"{name}: this is one of llm.c's files, but not of training tokens.")
    else:
        dtype = np.dtype(dtype or _usual_type(name, head, vocabulary)).newbyteorder("<").str
        count = -(-size // np.dtype(dtype).itemsize)
    if size != (expected := header + count * np.dtype(dtype).itemsize):
        advice = "Copy it again" if header else "Copy it again, or name its type with data.dtype"
        raise Refused(
            f"{name}: it has {size:,} bytes, but {count:,} ids of {np.dtype(dtype).name} would "
            f"make {expected:,}. {advice}."
        )
    return IdFile(path, dtype, header, count, end)


def _refuse_other_formats(name: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise Refused(f"{name}: this is only a Git LFS pointer. Run `git lfs pull`.")
    if head.startswith(b"MMIDIDX"):
        raise Refused(f"{name}: this is a Megatron index. Use data=megatron.")
    # gzip's mark is only two bytes, and so is also the id 35615. Its third byte is always 8.
    is_packed = compression_of(head) in ("bz2", "xz") or head.startswith(
        (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"PK\3\4")
    )
    if is_packed and not name.lower().endswith(".bin"):
        raise Refused(f"{name}: ids are read in place, so unpack this into .bin or .npy files.")
    if head.startswith(b"PK\3\4") and b"data.pkl" in head[:200]:
        raise Refused(f"{name}: `torch.save` wrote this. Save the ids with `numpy.save` instead.")
    if len(head) >= 64 and head.isascii() and not bytes(set(head) & set(range(9))):
        raise Refused(f"{name}: this is text, and not token ids. Use data=text.")


def _usual_type(name: str, head: bytes, vocabulary: int) -> str:
    """A wrong width would give wrong ids that may all be in the vocabulary, so it is checked."""
    halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2")
    low, high = halves[0::2], halves[1::2]
    if vocabulary > 2**16 and (high > vocabulary >> 16).sum() * 2 > len(high):
        raise Refused(f"{name}: its ids look narrower than uint32. Try data.dtype=uint16.")
    if vocabulary <= 2**16 and len(high) >= 8 and low.any() and not high.any():
        wider = "uint32" if low[1::2].any() else "int64"
        raise Refused(f"{name}: every other id would be 0 as uint16. Try data.dtype={wider}.")
    return "uint16" if vocabulary <= 2**16 else "uint32"


def _npy_layout(path: Path) -> tuple[str, int, int]:
    """The type, the header's size and the number of ids."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, SyntaxError, TokenError, TypeError) as error:
        advice = "It is damaged or cut short: copy it again"
        if "object" in str(error).lower():
            advice = "Join its lists with `numpy.concatenate`, and save that"
        cause = printable(error)
        raise Refused(f"{printable(path)}: can't be read ({cause}). {advice}.") from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        order = "" if array.flags.c_contiguous else " in Fortran's order"
        raise Refused(
            f"{printable(path)}: it holds {array.dtype} of shape {array.shape}{order}. Save the "
            "ids as one row of integers: `numpy.save(path, ids.astype('uint32').ravel())`."
        )
    return array.dtype.str, array.offset, array.size
