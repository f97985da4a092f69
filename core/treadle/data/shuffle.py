"""A shuffle that is computed from the index, so that it needs no table and has no state.

Runs resume by index: any change to these numbers changes the data of every run in progress.
"""

import struct
from hashlib import blake2b

_MASK = 2**64 - 1
_ROUNDS = struct.Struct("<6Q")


class Shuffle:
    """A permutation of `range(size)`: a Feistel network, repeated until it lands in range."""

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size = size
        # Very narrow halves would reach only a few of the possible orders.
        self._bits = max(((size - 1).bit_length() + 1) // 2, 2)
        name = f"{size} {seed} {epoch}".encode()
        self._keys: tuple[int, ...] = _ROUNDS.unpack(
            blake2b(name, digest_size=_ROUNDS.size).digest()
        )

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._size:
            raise IndexError(index)
        bits = self._bits
        while True:
            left, right = divmod(index, 1 << bits)
            for key in self._keys:
                mixed = (right + key) * 0x9E3779B97F4A7C15 & _MASK
                mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & _MASK
                left, right = right, left ^ mixed >> 64 - bits
            index = left << bits | right
            if index < self._size:
                return index
