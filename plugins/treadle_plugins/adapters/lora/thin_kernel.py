"""Both products of a wide gradient with an adapter's thin matrices, in one pass over it.

    u = dz B        dB = dzᵀ low

A program walks down a strip of dz. Partial sums are added afterwards, in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A tile's rows and columns, the tiles that a program takes, its warps, and its pipeline's stages.
TILING = (64, 256, 32, 4, 4)


@triton.jit  # type: ignore[untyped-decorator]
def _thin_gradients_kernel(  # type: ignore[no-untyped-def]
    dz, b, low, u_parts, db_parts, rows, WIDTH: tl.constexpr, RANK: tl.constexpr,
    PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    strip, part = tl.program_id(0), tl.program_id(1)
    column, rank = strip * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, PADDED)[None, :]
    b_strip = tl.load(b + column[:, None] * RANK + rank, mask=rank < RANK, other=0)
    db = tl.zeros((COLUMNS, PADDED), tl.float32)
    for tile in range(part * TILES, tl.minimum((part + 1) * TILES, tl.cdiv(rows, ROWS))):
        row = (tile * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        in_thin = (row < rows) & (rank < RANK)
        wide = tl.load(dz + row * WIDTH + column[None, :], mask=row < rows, other=0)
        db = tl.dot(tl.trans(wide), tl.load(low + row * RANK + rank, mask=in_thin, other=0), db)
        u_tile = u_parts + (strip.to(tl.int64) * rows + row) * RANK + rank
        tl.store(u_tile, tl.dot(wide, b_strip), mask=in_thin)
    tl.store(db_parts + (part * WIDTH + column[:, None]) * RANK + rank, db, mask=rank < RANK)


def gradients(dz: Tensor, b: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
    tile_rows, tile_columns, tiles, warps, stages = TILING
    rows, (width, rank) = len(dz), b.shape
    strips, parts = width // tile_columns, triton.cdiv(rows, tile_rows * tiles)
    u_parts = dz.new_empty(strips, rows, rank)
    db_parts = dz.new_empty(parts, width, rank, dtype=torch.float32)
    _thin_gradients_kernel[strips, parts](
        dz.contiguous(), b.contiguous(), low.contiguous(), u_parts, db_parts, rows, width, rank,
        max(16, triton.next_power_of_2(rank)), tile_rows, tile_columns, tiles,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return u_parts.sum(0), db_parts.sum(0).to(b.dtype)
