"""Reads Megatron's `.bin` and `.idx` pairs."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import Refused
from treadle_plugins.datasets.files import printable
from treadle_plugins.datasets.token_index import read_ids

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK_DOCUMENTS = 2**16
_BLOCK_TOKENS = 2**24


@dataclass(frozen=True)
class Pair:
    tokens: Path
    index: Path
    dtype: str
    sequences: int
    count: int
    """Of documents."""
    header: int = 0

    @staticmethod
    def at(prefix: str) -> "Pair":
        tokens, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        for path in (tokens, index):
            if not path.is_file():
                raise Refused(
                    f"{printable(path)} is missing: each .bin needs its .idx beside it. For ids "
                    "without an index, use data=tokens."
                )
        with index.open("rb") as stream:
            header = stream.read(_HEADER.size).ljust(_HEADER.size)
        magic, version, code, sequences, boundaries = _HEADER.unpack(header)
        if magic != _MAGIC or version != 1 or code not in _DTYPES:
            raise Refused(
                f"{printable(index)} is not a Megatron index of integer tokens (MMIDIDX version 1)."
            )
        if index.stat().st_size < _HEADER.size + 12 * sequences + 8 * boundaries:
            raise Refused(f"{printable(index)} is cut short. Copy it again.")
        return Pair(tokens, index, _DTYPES[code], sequences, max(boundaries - 1, 0))

    def _array(self, dtype: str, offset: int, count: int) -> NDArray[np.integer[Any]]:
        return np.fromfile(self.index, dtype, count, offset=_HEADER.size + offset)

    def edges(self, first: int, last: int) -> NDArray[np.int64]:
        """Where documents `first` to `last` begin in the `.bin`, in tokens, and where they end."""
        bounds = self._array("<i8", 12 * self.sequences + 8 * first, last - first + 1)
        low, high = int(bounds[0]), int(bounds[-1])
        if low < 0 or high > self.sequences or (np.diff(bounds) < 0).any():
            raise Refused(f"{printable(self.index)} is damaged: its documents are out of order.")
        if low == high:
            return np.zeros(len(bounds), np.int64)
        width = np.dtype(self.dtype).itemsize
        lengths = self._array("<i4", 4 * low, high - low)
        pointers = self._array("<i8", 4 * self.sequences + 8 * low, high - low)
        starts = int(pointers[0]) // width + np.append(0, np.cumsum(lengths, dtype=np.int64))
        if starts[0] < 0 or (lengths < 0).any() or (starts[:-1] * width != pointers).any():
            raise Refused(f"{printable(self.index)} is damaged: its lengths and offsets disagree.")
        if starts[-1] * width > self.tokens.stat().st_size:
            raise Refused(f"{printable(self.tokens)} is shorter than its .idx says. Copy it again.")
        edges: NDArray[np.int64] = starts[bounds - low]
        return edges

    def confirm_whole(self) -> None:
        """Refuse an index whose documents leave sequences out, as Megatron does."""
        first = last = 0
        if self.count:
            first = int(self._array("<i8", 12 * self.sequences, 1)[0])
            last = int(self._array("<i8", 12 * self.sequences + 8 * self.count, 1)[0])
        if (first, last) != (0, self.sequences):
            raise Refused(
                f"{printable(self.index)}: its documents cover sequences {first:,} to {last:,}, "
                f"but it has {self.sequences:,}. Write the index again, or read the .bin by itself "
                f"with data=tokens data.dtype={np.dtype(self.dtype).name}."
            )

    def paths(self) -> list[Path]:
        return [self.tokens, self.index]

    def settings(self) -> list[Any]:
        return []

    def documents(self) -> Iterator[tuple[int, NDArray[np.uint32]]]:
        for first in range(0, self.count, _BLOCK_DOCUMENTS):
            edges = self.edges(first, min(first + _BLOCK_DOCUMENTS, self.count)).tolist()
            origin, block = 0, np.empty(0, "<u4")
            for start, stop in pairwise(edges):
                if stop > origin + len(block):
                    end = min(max(start + _BLOCK_TOKENS, stop), edges[-1])
                    origin, block = start, read_ids(self, start, end).astype("<u4")
                if stop > start:
                    yield start, block[start - origin : stop - origin]
