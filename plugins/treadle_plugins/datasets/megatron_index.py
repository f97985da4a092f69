"""Reads Megatron's `.bin` and `.idx` pairs."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import Refused

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class Pair:
    tokens: Path
    index: Path
    dtype: str
    sequences: int
    documents: int

    @staticmethod
    def at(prefix: str) -> "Pair":
        tokens, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        for path in (tokens, index):
            if not path.is_file():
                raise Refused(f"{path} is missing: each .bin needs its .idx beside it.")
        with index.open("rb") as stream:
            header = stream.read(_HEADER.size).ljust(_HEADER.size)
        magic, version, code, sequences, boundaries = _HEADER.unpack(header)
        if magic != _MAGIC or version != 1 or code not in _DTYPES:
            raise Refused(f"{index} is not a Megatron index of integer tokens (MMIDIDX version 1).")
        if index.stat().st_size < _HEADER.size + 12 * sequences + 8 * boundaries:
            raise Refused(f"{index} is cut short. Copy it again.")
        return Pair(tokens, index, _DTYPES[code], sequences, max(boundaries - 1, 0))

    def _array(self, dtype: str, offset: int, count: int) -> NDArray[np.integer[Any]]:
        return np.fromfile(self.index, dtype, count, offset=_HEADER.size + offset)

    def edges(self, first: int, last: int) -> NDArray[np.int64]:
        """Where documents `first` to `last` begin in the `.bin`, in tokens, and where they end."""
        bounds = self._array("<i8", 12 * self.sequences + 8 * first, last - first + 1)
        low, high = int(bounds[0]), int(bounds[-1])
        if low < 0 or high > self.sequences or (np.diff(bounds) < 0).any():
            raise Refused(f"{self.index} is damaged: its documents are out of order.")
        if low == high:
            return np.zeros(len(bounds), np.int64)
        width = np.dtype(self.dtype).itemsize
        lengths = self._array("<i4", 4 * low, high - low)
        pointers = self._array("<i8", 4 * self.sequences + 8 * low, high - low)
        starts = int(pointers[0]) // width + np.append(0, np.cumsum(lengths, dtype=np.int64))
        if starts[0] < 0 or (lengths < 0).any() or (starts[:-1] * width != pointers).any():
            raise Refused(f"{self.index} is damaged: its lengths and offsets disagree.")
        if starts[-1] * width > self.tokens.stat().st_size:
            raise Refused(f"{self.tokens} is shorter than its .idx says. Copy it again.")
        edges: NDArray[np.int64] = starts[bounds - low]
        return edges

    def read(self, start: int, stop: int) -> NDArray[np.integer[Any]]:
        offset = start * np.dtype(self.dtype).itemsize
        return np.fromfile(self.tokens, self.dtype, stop - start, offset=offset)
