"""The Triton kernels behind gpt_ops.py: two matmuls that finish each tile with GELU's part."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# Rows, columns and depth of a tile, warps, and pipeline stages. Two programs fit on each
# multiprocessor, so that one multiplies while the other finishes its tile.
FORWARD = (128, 128, 64, 8, 3)
BACKWARD = (128, 128, 64, 4, 3)


@triton.jit  # type: ignore[untyped-decorator]
def _gelu_matmul_kernel(  # type: ignore[no-untyped-def]
    x, weight, bias, values, slopes, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) // (N // COLUMNS) * ROWS
    column = tl.program_id(0) % (N // COLUMNS) * COLUMNS
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        z = tl.dot(x.load([row, k]), weight.load([column, k]).T, z)
    z += tl.load(bias + column + tl.arange(0, COLUMNS)).to(tl.float32)[None, :]
    # (1 + tanh(u)) / 2 is sigmoid(2u), with 2u = z (a + b z²).
    a, b, square = 1.5957691216057308, 0.07135481627260025, z * z
    gate = tl.sigmoid(z * (a + b * square))
    value = z * gate
    values.store([row, column], value.to(values.dtype))
    slope = gate + value * (1 - gate) * (a + 3 * b * square)
    slopes.store([row, column], slope.to(slopes.dtype))


@triton.jit  # type: ignore[untyped-decorator]
def _slope_matmul_kernel(  # type: ignore[no-untyped-def]
    upstream, weight, slopes, gradients, sums, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    band = tl.program_id(0) // (N // COLUMNS)
    row, column = band * ROWS, tl.program_id(0) % (N // COLUMNS) * COLUMNS
    gradient = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        gradient = tl.dot(upstream.load([row, k]), weight.load([k, column]), gradient)
    gradient *= slopes.load([row, column]).to(tl.float32)
    gradients.store([row, column], gradient.to(gradients.dtype))
    tl.store(sums + band * N + column + tl.arange(0, COLUMNS), tl.sum(gradient, 0))


def _tiles(tensor: Tensor, *shape: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor.contiguous(), list(shape))


def gelu_matmul(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns, depth, warps, stages = FORWARD
    values, slopes = (x.new_empty(len(x), len(weight)) for _ in range(2))
    _gelu_matmul_kernel[(triton.cdiv(len(x), rows) * (len(weight) // columns),)](
        _tiles(x, rows, depth), _tiles(weight, columns, depth), bias,
        _tiles(values, rows, columns), _tiles(slopes, rows, columns),
        *weight.shape, rows, columns, depth, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return values, slopes


def slope_matmul(upstream: Tensor, weight: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns, depth, warps, stages = BACKWARD
    bands, inner = triton.cdiv(len(slopes), rows), slopes.shape[1]
    gradients, sums = (
        slopes.new_empty(slopes.shape),
        slopes.new_empty(bands, inner, dtype=torch.float32),
    )
    _slope_matmul_kernel[(bands * (inner // columns),)](
        _tiles(upstream, rows, depth), _tiles(weight, depth, columns),
        _tiles(slopes, rows, columns), _tiles(gradients, rows, columns), sums,
        inner, len(weight), rows, columns, depth, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return gradients, sums.sum(0).to(slopes.dtype)
