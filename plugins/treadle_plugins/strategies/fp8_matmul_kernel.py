"""An FP8 matmul for Hopper that also finds its result's peak, which spares a pass over memory.

    z = a_scale b_scale a b.T,   peak = max |z|

Its twin is `fp8_ops.multiply` with `fast`, followed by `fp8_ops.peak_of`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle_plugins.models.kernels.feed_forward_kernels import (
    COLUMNS,
    ROWS,
    corner_of,
    halves,
    program_grid,
    tiles_of,
)
from treadle_plugins.strategies.fp8_ops import LEAST_PEAK

DEPTH = tl.constexpr(128)


@triton.jit  # type: ignore[untyped-decorator]
def _fp8_peak_matmul_kernel(  # type: ignore[no-untyped-def]
    a, b, product, peak, a_scale, b_scale, rows, N: tl.constexpr, K: tl.constexpr
):
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(N, COLUMNS)
    factor = tl.load(a_scale) * tl.load(b_scale)
    row_peaks = tl.zeros((ROWS,), tl.float32)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, column = corner_of(tile, rows, across)
        z = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, K, DEPTH):
            z = tl.dot(a.load([row, k]), b.load([column, k]).T, z)
        row_peaks = tl.maximum(row_peaks, tl.max(tl.abs(z), 1))
        left, right = halves(z)
        product.store([row, column], (left * factor).to(product.dtype))
        product.store([row, column + COLUMNS // 2], (right * factor).to(product.dtype))
    tl.atomic_max(peak, tl.max(row_peaks) * factor)


def suits(a: Tensor, b: Tensor) -> bool:
    """With few tiles for each program, the last round would leave too many of them idle."""
    tiles, (programs,) = len(a) * len(b) / int(ROWS * COLUMNS), program_grid(a)
    return torch.cuda.get_device_capability(a.device)[0] == 9 and tiles >= 3 * programs


def product_and_peak(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor
) -> tuple[Tensor, Tensor]:
    product = a.new_empty(len(a), len(b), dtype=torch.bfloat16)
    peak = a_scale.new_full((), LEAST_PEAK)
    _fp8_peak_matmul_kernel[program_grid(a)](
        tiles_of(a, ROWS, DEPTH), tiles_of(b, COLUMNS, DEPTH), tiles_of(product, ROWS, 128),
        peak, a_scale, b_scale, len(a), *b.shape, num_warps=8, num_stages=4,
    )  # fmt: skip
    return product, peak
