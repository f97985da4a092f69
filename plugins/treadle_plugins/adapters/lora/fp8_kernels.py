"""Matmuls with a frozen FP8 weight, and the Triton kernels around them.

    x Wᵀ = r ⊙ (fp8(x / s) codesᵀ),   where r = s · W's scale, and s has a value for each row of x

A scale for each token needs only one pass over x, and doesn't depend on the rest of the batch. The
fastest matmul takes no such scales, so r is left to whichever kernel reads the product next.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle_plugins.adapters.lora.quantized import FP8

# A tile's rows and columns, and its warps.
TRANSPOSE = (128, 128, 8)
ADD = (64, 128, 4)


@triton.jit  # type: ignore[untyped-decorator]
def _cast_rows_kernel(x, weight_scale, cast, row_scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + column, mask=column < WIDTH, other=0).to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(values)), 1e-30)
    # Clearing the mantissa rounds down to a power of two. The peak then lands in [128, 256).
    scale = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 128
    tl.store(cast + row * WIDTH + column, values * (1 / scale), mask=column < WIDTH)
    tl.store(row_scales + row, scale * tl.load(weight_scale).to(tl.float32))


@triton.jit  # type: ignore[untyped-decorator]
def _transpose_kernel(  # type: ignore[no-untyped-def]
    x, result, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < HEIGHT) & (column < WIDTH)
    tile = tl.load(x + row * WIDTH + column, mask=inside)
    tl.store(result + column * HEIGHT + row, tile, mask=inside)


@triton.jit  # type: ignore[untyped-decorator]
def _scale_and_add_kernel(  # type: ignore[no-untyped-def]
    y, row_scales, low, thin, rows, WIDTH: tl.constexpr, RANK: tl.constexpr,
    RANK_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    total = tl.load(y + row * WIDTH + column, mask=inside).to(tl.float32)
    total *= tl.load(row_scales + row, mask=row < rows)
    for first in tl.static_range(0, RANK, 16):
        rank = first + tl.arange(0, 16)
        in_low = (row < rows) & (rank[None, :] < RANK)
        in_thin = (rank[:, None] < RANK) & (column < WIDTH)
        left = tl.load(low + row * RANK + rank[None, :], mask=in_low, other=0)
        right_tile = thin + rank[:, None] * RANK_STRIDE + column * COLUMN_STRIDE
        total = tl.dot(left, tl.load(right_tile, mask=in_thin, other=0), total)
    tl.store(y + row * WIDTH + column, total, mask=inside)


def unscaled_product(
    x: Tensor, codes: Tensor, weight_scale: Tensor, backward: bool
) -> tuple[Tensor, Tensor]:
    """`x Wᵀ`, or in the backward pass `x W`, before its rows are multiplied by r; and r."""
    cast, row_scales = cast_rows(x, weight_scale)
    # FP8 matmuls take only one layout. Transposing each time spares a second copy of the base.
    right = (transpose(codes) if backward else codes).view(FP8).T
    one = _one(x.device)
    product = torch._scaled_mm(
        cast, right, one, one, out_dtype=x.dtype, use_fast_accum=not backward
    )
    return product, row_scales


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def cast_rows(x: Tensor, weight_scale: Tensor) -> tuple[Tensor, Tensor]:
    cast, row_scales = x.new_empty(x.shape, dtype=FP8), x.new_empty(len(x), dtype=torch.float32)
    block = triton.next_power_of_2(x.shape[1])
    _cast_rows_kernel[(len(x),)](
        x.contiguous(), weight_scale, cast, row_scales, x.shape[1], block,
        num_warps=min(16, max(4, block // 2048)),
    )  # fmt: skip
    return cast, row_scales


def transpose(codes: Tensor) -> Tensor:
    (height, width), (rows, columns, warps) = codes.shape, TRANSPOSE
    result = codes.new_empty(width, height)
    _transpose_kernel[triton.cdiv(width, columns), triton.cdiv(height, rows)](
        codes.contiguous(), result, height, width, rows, columns, num_warps=warps
    )
    return result


def scale_and_add(y: Tensor, row_scales: Tensor, low: Tensor | None, thin: Tensor | None) -> None:
    """y = r ⊙ y + low thin, in place."""
    if low is None or thin is None:
        y.mul_(row_scales[:, None])
        return
    rows, columns, warps = ADD
    _scale_and_add_kernel[triton.cdiv(y.shape[1], columns), triton.cdiv(len(y), rows)](
        y, row_scales, low.contiguous(), thin, *y.shape, len(thin), *thin.stride(), rows, columns,
        num_warps=warps,
    )  # fmt: skip
