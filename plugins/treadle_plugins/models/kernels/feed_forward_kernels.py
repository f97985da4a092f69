"""The Triton kernels behind feed_forward_ops.py: matmuls that end each tile with an activation.

They need Hopper's copy engine and shared memory. A program takes every tile that is a whole grid
apart, and loads the next one's inputs while it finishes the last, in pieces that fit its registers.

    GELU     z = x up.T + bias,  values = z Φ(z),  slopes = d values / dz
             backward: inner = (dy down) slopes,  and its sum over rows for the bias
    SwiGLU   g, u = x up.T,  values = g σ(g) u
             backward: dv = dy down,  dg = dv u σ(g) (1 + g (1 - σ(g))),  du = dv g σ(g)

σ is the sigmoid, and Φ(z) is taken as σ(z (a + b z² + c z⁴)). With c = 0 that is the usual tanh
form. For the exact form, a fit with c keeps the values within 3e-5, which is far inside bf16.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

ROWS, COLUMNS, DEPTH = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
BANDS = tl.constexpr(16)  # Of rows, taken together so that their inputs stay in the L2 cache.


@triton.jit
def corner_of(tile, rows, across):  # type: ignore[no-untyped-def]
    """A tile's first row and column. Tiles are numbered down a group of bands, and then across."""
    first = tile // (BANDS * across) * BANDS
    bands, place = min(BANDS, tl.cdiv(rows, ROWS) - first), tile % (BANDS * across)
    return (first + place % bands) * ROWS, place // bands * COLUMNS


@triton.jit  # type: ignore[untyped-decorator]
def _product(tile, x, weight, rows, N, K, LAYOUT: tl.constexpr, low=None, thin=None):  # type: ignore[no-untyped-def]
    """A tile's first row and column, and the left and right halves of its product.

    `low` and `thin` go on where `x` and `weight` end, for one more step. That adds their product.
    """
    row, column = corner_of(tile, rows, N // COLUMNS)
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(0, K + DEPTH * (low is not None), DEPTH):
        inputs, matrix, k = x, weight, step
        if low is not None:  # noqa: SIM102  (the first is decided when compiling)
            if step == K:
                inputs, matrix, k = low, thin, step - K
        if LAYOUT == "backward":
            part = matrix.load([k, column])
        elif LAYOUT == "forward":
            part = matrix.load([column, k]).T
        else:  # Gates on the left, and what they gate on the right. LAYOUT is the gates in a group.
            pair = matrix.load([column // 2 // LAYOUT * 2, column // 2 % LAYOUT, k])
            part = pair.reshape(COLUMNS, DEPTH).T
        z = tl.dot(inputs.load([row, k]), part, z)
    left, right = halves(z)
    return row, column, left, right


@triton.jit
def halves(z):  # type: ignore[no-untyped-def]
    return z.reshape(ROWS, 2, z.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def sigmoid_of(x):  # type: ignore[no-untyped-def]
    """With one special-function instruction, and not two. Its error is below bf16's."""
    tanh: tl.constexpr = "tanh.approx.f32 $0, $1;"
    return 0.5 * tl.inline_asm_elementwise(tanh, "=f,f", [0.5 * x], tl.float32, True, 1) + 0.5


@triton.jit  # type: ignore[untyped-decorator]
def _gelu(z, bias, values, slopes, row, column, EXACT: tl.constexpr):  # type: ignore[no-untyped-def]
    z += tl.load(bias + column + tl.arange(0, z.shape[1])).to(tl.float32)[None, :]
    if EXACT:  # The fit turns back after |z| = 7, where Φ has long been 0 or 1.
        a, b, c, square = 1.5950157686, 0.0740112921, -0.000703033578, tl.minimum(z * z, 49.0)
        gate = sigmoid_of(z * (a + square * (b + c * square)))
        growth = a + square * (3 * b + 5 * c * square)
    else:
        a, b, square = 1.5957691216057308, 0.07135481627260025, z * z
        gate = sigmoid_of(z * (a + b * square))
        growth = a + 3 * b * square
    value = z * gate
    values.store([row, column], value.to(values.dtype))
    slope = gate + (value - value * gate) * growth
    slopes.store([row, column], slope.to(slopes.dtype))


@triton.jit  # type: ignore[untyped-decorator]
def _gelu_matmul_kernel(  # type: ignore[no-untyped-def]
    x, weight, values, slopes, bias, rows, N: tl.constexpr, K: tl.constexpr, EXACT: tl.constexpr
):
    tiles = tl.cdiv(rows, ROWS) * (N // COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column, left, right = _product(tile, x, weight, rows, N, K, "forward")
        quarters = halves(left) + halves(right)
        for index in tl.static_range(4):
            _gelu(quarters[index], bias, values, slopes, row, column + 64 * index, EXACT)


@triton.jit  # type: ignore[untyped-decorator]
def _slope_matmul_kernel(x, weight, slopes, inner, sums, rows, N: tl.constexpr, K: tl.constexpr):  # type: ignore[no-untyped-def]
    tiles = tl.cdiv(rows, ROWS) * (N // COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column, left, right = _product(tile, x, weight, rows, N, K, "backward")
        for index in tl.static_range(2):
            start = column + 128 * index
            gradient = (left, right)[index] * slopes.load([row, start]).to(tl.float32)
            inner.store([row, start], gradient.to(inner.dtype))
            tl.store(sums + row // ROWS * N + start + tl.arange(0, 128), tl.sum(gradient, 0))


@triton.jit  # type: ignore[untyped-decorator]
def _swiglu_matmul_kernel(  # type: ignore[no-untyped-def]
    x, weight, values, groups, GATES: tl.constexpr, rows, N: tl.constexpr, K: tl.constexpr,
    low, thin,
):  # fmt: skip
    tiles = tl.cdiv(rows, ROWS) * (N // COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column, gate, up = _product(tile, x, weight, rows, N, K, GATES, low, thin)
        start = column - column // 2 % GATES
        groups.store([row, start], gate.to(groups.dtype))
        groups.store([row, start + GATES], up.to(groups.dtype))
        values.store([row, column // 2], (gate * sigmoid_of(gate) * up).to(values.dtype))


@triton.jit  # type: ignore[untyped-decorator]
def _unswiglu_matmul_kernel(  # type: ignore[no-untyped-def]
    x, weight, groups, inner, GATES: tl.constexpr, rows, N: tl.constexpr, K: tl.constexpr,
    low, thin,
):  # fmt: skip
    tiles = tl.cdiv(rows, ROWS) * (N // COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column, left, right = _product(tile, x, weight, rows, N, K, "backward", low, thin)
        for index in tl.static_range(2):
            start = 2 * (column + 128 * index) - (column + 128 * index) % GATES
            gate = groups.load([row, start]).to(tl.float32)
            up = groups.load([row, start + GATES]).to(tl.float32)
            sigmoid = sigmoid_of(gate)
            gradient = (left, right)[index] * sigmoid
            inner.store([row, start + GATES], (gradient * gate).to(inner.dtype))
            inner.store([row, start], (gradient * up * (1 + gate * (1 - sigmoid))).to(inner.dtype))


def tiles_of(tensor: Tensor, *shape: Any) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor.contiguous(), [int(size) for size in shape])


def program_grid(x: Tensor) -> tuple[int]:
    return (torch.cuda.get_device_properties(x.device).multi_processor_count,)


def gelu_matmul(
    x: Tensor, weight: Tensor, bias: Tensor, values: Tensor, slopes: Tensor, exact: bool
) -> None:
    _gelu_matmul_kernel[program_grid(x)](
        tiles_of(x, ROWS, DEPTH), tiles_of(weight, COLUMNS, DEPTH),
        tiles_of(values, ROWS, 64), tiles_of(slopes, ROWS, 64), bias, len(x), *weight.shape, exact,
        num_warps=8, num_stages=4,
    )  # fmt: skip


def slope_matmul(upstream: Tensor, weight: Tensor, slopes: Tensor, inner: Tensor) -> Tensor:
    """Fill `inner`, and return the sum of its rows."""
    bands, columns = triton.cdiv(len(slopes), int(ROWS)), slopes.shape[1]
    sums = slopes.new_empty(bands, columns, dtype=torch.float32)
    _slope_matmul_kernel[program_grid(upstream)](
        tiles_of(upstream, ROWS, DEPTH), tiles_of(weight, DEPTH, COLUMNS),
        tiles_of(slopes, ROWS, 128), tiles_of(inner, ROWS, 128), sums, len(slopes), *weight.T.shape,
        num_warps=8, num_stages=3,
    )  # fmt: skip
    return sums.sum(0).to(slopes.dtype)


def swiglu_matmul(
    x: Tensor, weight: Tensor, gates: int, values: Tensor, groups: Tensor,
    added: tuple[Tensor, Tensor] | None = None,
) -> None:  # fmt: skip
    """`added` is a second `x` and `weight`, DEPTH wide, whose product joins the first's."""
    low = thin = None
    if added is not None:
        low = tiles_of(added[0], ROWS, DEPTH)
        thin = tiles_of(added[1].unflatten(0, (-1, gates)), 2, 128, DEPTH)
    _swiglu_matmul_kernel[program_grid(x)](
        tiles_of(x, ROWS, DEPTH), tiles_of(weight.unflatten(0, (-1, gates)), 2, 128, DEPTH),
        tiles_of(values, ROWS, 128), tiles_of(groups, ROWS, 128), gates, len(x), *weight.shape,
        low, thin, num_warps=8, num_stages=4,
    )  # fmt: skip


def unswiglu_matmul(
    upstream: Tensor, weight: Tensor, gates: int, groups: Tensor, inner: Tensor,
    added: tuple[Tensor, Tensor] | None = None,
) -> None:  # fmt: skip
    """`added` is a second `upstream` and `weight`, as in `swiglu_matmul`."""
    low = thin = None
    if added is not None:
        low, thin = tiles_of(added[0], ROWS, DEPTH), tiles_of(added[1], DEPTH, COLUMNS)
    _unswiglu_matmul_kernel[program_grid(upstream)](
        tiles_of(upstream, ROWS, DEPTH), tiles_of(weight, DEPTH, COLUMNS),
        tiles_of(groups, ROWS, 128), tiles_of(inner, ROWS, 128), gates, len(groups),
        *weight.T.shape, low, thin, num_warps=8, num_stages=3,
    )  # fmt: skip
