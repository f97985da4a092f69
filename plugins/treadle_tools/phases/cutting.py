"""Serves short sequences from a source that is also read in long ones.

Windows of two lengths would be shuffled differently, and so would overlap at random. A source is
therefore always opened at its longest length, and a shorter phase cuts these *blocks* into pieces.
Runs resume by index: any change to the order of the pieces changes the data of runs in progress.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.dataset import Sample, Window

_GROUP = 256


@dataclass(frozen=True, kw_only=True)
class Cut:
    """The order in which one stretch takes the pieces of a source's blocks.

    It takes the first piece of each block in a group, then the second of each, and so on, so that a
    batch isn't made of a few long passages. No group crosses the end of an epoch or of the stretch.
    """

    first: int
    """The index of its first block."""
    pieces: int
    """In each block."""
    planned: int
    """The blocks that it would use up if no sample were skipped."""
    epoch: int
    """The blocks in an epoch."""

    def locate(self, position: int) -> tuple[int, int]:
        """The block and the piece of the stretch's sample number `position`."""
        group = self._group(self.first + position // self.pieces)
        piece, block = divmod(position - (group.start - self.first) * self.pieces, len(group))
        return group[block], piece

    def next_block(self, taken: int) -> int:
        """The first block that the first `taken` samples leave untouched."""
        if not taken:
            return self.first
        group = self._group(self.first + (taken - 1) // self.pieces)
        return min(group.stop, group.start + taken - (group.start - self.first) * self.pieces)

    def _group(self, block: int) -> range:
        end = self.first + self.planned
        if self.pieces == 1 or block >= end:
            return range(block, block + 1)
        start, epoch_start = block - (block - self.first) % _GROUP, block - block % self.epoch
        return range(max(start, epoch_start), min(start + _GROUP, epoch_start + self.epoch, end))


def stride(window: Window) -> int:
    return window.length - window.overlap


def piece_of(block: Sample, piece: int, window: Window, token_bytes: NDArray[np.int64]) -> Sample:
    """It is short or empty if it lies at the end of the split."""
    start = piece * stride(window)
    stop = start + window.length
    tokens = block.tokens[start:stop]
    starts = block.starts[(block.starts >= start) & (block.starts < stop)] - start
    size = int(token_bytes[tokens[window.overlap :]].sum())
    extras = {name: array[start:stop] for name, array in block.extras.items()}
    return Sample(tokens, starts, block.source, size, extras)
