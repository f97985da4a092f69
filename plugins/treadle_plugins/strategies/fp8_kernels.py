"""The Triton kernels behind fp8.py: one finds a matrix's largest magnitude, and one casts it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

SWEEP = (8192, 8)  # Elements that a program reads, and its warps.
TILE = (64, 128, 4)  # Rows, columns and warps.


@triton.jit  # type: ignore[untyped-decorator]
def _fp8_peak_kernel(x, peak, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    # From the end, which was written last and so is still in the cache.
    block = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    index = block * BLOCK + tl.arange(0, BLOCK)
    largest = tl.max(tl.abs(tl.load(x + index, mask=index < count, other=0).to(tl.float32)))
    if largest > tl.load(peak):
        tl.atomic_max(peak, largest, sem="relaxed")


@triton.jit  # type: ignore[untyped-decorator]
def _fp8_cast_kernel(  # type: ignore[no-untyped-def]
    x, peak, straight, transposed, rows, WIDTH: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    scaled = tl.load(x + row * WIDTH + column, mask=inside).to(tl.float32)
    scaled *= tl.div_rn(LIMIT, tl.load(peak))
    if straight is not None:
        tl.store(straight + row * WIDTH + column, scaled, mask=inside)
    if transposed is not None:
        tl.store(transposed + column * rows + row, scaled, mask=inside)


def peak_of(x: Tensor) -> Tensor:
    block, warps = SWEEP
    peak = x.new_full((), 1e-12, dtype=torch.float32)
    _fp8_peak_kernel[(triton.cdiv(x.numel(), block),)](x, peak, x.numel(), block, num_warps=warps)
    return peak


def cast(
    x: Tensor, peak: Tensor, dtype: torch.dtype, straight: Tensor | None, transposed: Tensor | None
) -> None:
    """Fill either or both with `x`, scaled so that `peak` becomes the type's largest value."""
    rows, columns, warps = TILE
    programs = triton.cdiv(len(x), rows) * triton.cdiv(x.shape[1], columns)
    _fp8_cast_kernel[(programs,)](
        x, peak, straight, transposed, *x.shape, torch.finfo(dtype).max, rows, columns,
        num_warps=warps,
    )  # fmt: skip
