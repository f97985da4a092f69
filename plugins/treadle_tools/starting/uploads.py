"""Copying large tensors from the host to a GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

PIECE_BYTES = 1 << 25


def copy_in(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`. It returns when `source` has been read.

    CUDA moves ordinary memory through a pinned buffer with one thread. torch pins with all of
    them, and keeps the buffers for reuse, so a large tensor goes in pieces.
    """
    from torch import Tensor

    is_upload = target.is_cuda and source.is_cpu and type(target) is type(source) is Tensor
    if not is_upload or source.nbytes < PIECE_BYTES or source.is_pinned():
        target.copy_(source)
        return
    count = source.nbytes // PIECE_BYTES + 1
    for room, piece in zip(target.chunk(count), source.chunk(count), strict=True):
        room.copy_(piece.pin_memory(), non_blocking=True)
