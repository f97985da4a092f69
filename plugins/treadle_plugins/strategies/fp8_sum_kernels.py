"""The Triton kernels behind `fp8_ops.add_product`, which adds a weight's gradient to its total.

torch's FP8 matmul can't add to its output. After few tokens, a pass of its own for that takes half
as long as the matmul, so on Hopper a matmul of ours ends each tile with the addition.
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

DEPTH, SWEEP = tl.constexpr(128), tl.constexpr(2048)
MOST_TOKENS = 4096
"""The tensor cores' own sums have few bits. Up to this length they err less than bf16 rounds."""


@triton.jit  # type: ignore[untyped-decorator]
def _fp8_add_matmul_kernel(  # type: ignore[no-untyped-def]
    a, b, total, a_scale, b_scale, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    down, across = tl.cdiv(M, ROWS), tl.cdiv(N, COLUMNS)
    factor = tl.load(a_scale) * tl.load(b_scale)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, column = corner_of(tile, M, across)
        z = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, K, DEPTH):
            z = tl.dot(a.load([row, k]), b.load([column, k]).T, z)
        left, right = halves(z)
        quarters = halves(left) + halves(right)
        for index in tl.static_range(4):  # Only this program adds to these.
            total.atomic_add([row, column + 64 * index], (quarters[index] * factor).to(total.dtype))


def suits(total: Tensor, tokens: int) -> bool:
    """With few tiles for each program, the last round would leave too many of them idle."""
    tiles, (programs,) = total.numel() / int(ROWS * COLUMNS), program_grid(total)
    on_hopper = torch.cuda.get_device_capability(total.device)[0] == 9
    return on_hopper and tokens <= MOST_TOKENS and tiles >= 3 * programs


def add_matmul(total: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
    """`total += a_scale * b_scale * a @ b.T`."""
    _fp8_add_matmul_kernel[program_grid(a)](
        tiles_of(a, ROWS, DEPTH), tiles_of(b, COLUMNS, DEPTH), tiles_of(total, ROWS, 64),
        a_scale, b_scale, *total.shape, a.shape[1], num_warps=8, num_stages=4,
    )  # fmt: skip


@triton.jit
def _fp8_add_kernel(total, addend, count):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * SWEEP + tl.arange(0, SWEEP)
    inside = index < count
    so_far = tl.load(total + index, mask=inside).to(tl.float32)
    tl.store(total + index, so_far + tl.load(addend + index, mask=inside), mask=inside)


def add(total: Tensor, addend: Tensor) -> None:
    """`total += addend`, which torch does a quarter more slowly if their types differ."""
    _fp8_add_kernel[(triton.cdiv(total.numel(), int(SWEEP)),)](total, addend, total.numel())
