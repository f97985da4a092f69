"""The Triton kernels behind expert_feed_forward.py: matmuls with a matrix for each group of rows.

They work as feed_forward_kernels.py's do. A tile's rows belong to one expert. The copy engine cuts
loads and stores off at that expert's last row, so groups need no padding in memory.

    forward    g, u = x up.T,   v = w g σ(g) u,   y = v down.T
    backward   dv = dy down,    dw = sum(dv g σ(g) u),   du = w dv g σ(g),
               dg = w dv u σ(g) (1 + g (1 - σ(g)))
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged

from treadle_plugins.models.kernels.feed_forward_kernels import (
    COLUMNS,
    DEPTH,
    ROWS,
    halves,
    program_grid,
    sigmoid_of,
    tiles_of,
)


@triton.jit  # type: ignore[untyped-decorator]
def _product(tile, bands, x, weight, N, K, LAYOUT: tl.constexpr):  # type: ignore[no-untyped-def]
    """A tile's group (its first row and size), its place in that, and its product's two halves."""
    band, column = bands + tile // (N // COLUMNS) * 4, tile % (N // COLUMNS) * COLUMNS
    expert, start = tl.load(band), tl.load(band + 1)
    size, row = tl.load(band + 2), tl.load(band + 3)
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        if LAYOUT == "backward":
            part = weight.load([expert * K + k, column])
        elif LAYOUT == "forward":
            part = weight.load([expert * N + column, k]).T
        else:  # Gates on the left, and what they gate on the right.
            part = weight.load([2 * expert, column // 2, k]).reshape(COLUMNS, DEPTH).T
        z = tl.dot(x.load([start + row, k]), part, z)
    left, right = halves(z)
    return start, size, row, column, left, right


@triton.jit  # type: ignore[untyped-decorator]
def _expert_matmul_kernel(  # type: ignore[no-untyped-def]
    bands, count, x, weight, out, N: tl.constexpr, K: tl.constexpr, LAYOUT: tl.constexpr
):
    tiles = tl.load(count) * (N // COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        start, size, row, column, left, right = _product(tile, bands, x, weight, N, K, LAYOUT)
        store_ragged(out, start, size, [row, column], left.to(out.dtype))
        store_ragged(out, start, size, [row, column + 128], right.to(out.dtype))


@triton.jit  # type: ignore[untyped-decorator]
def _expert_swiglu_matmul_kernel(  # type: ignore[no-untyped-def]
    bands, count, x, weight, weights, values, groups, N: tl.constexpr, K: tl.constexpr
):
    tiles = tl.load(count) * (N // COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        start, size, row, column, gate, up = _product(tile, bands, x, weight, N, K, "gated")
        ids = row + tl.arange(0, ROWS)
        share = tl.load(weights + start + ids, mask=ids < size, other=0)[:, None]
        store_ragged(groups, start, size, [row, column // 2], gate.to(groups.dtype))
        store_ragged(groups, start, size, [row, (N + column) // 2], up.to(groups.dtype))
        value = gate * sigmoid_of(gate) * up * share
        store_ragged(values, start, size, [row, column // 2], value.to(values.dtype))


@triton.jit  # type: ignore[untyped-decorator]
def _expert_unswiglu_matmul_kernel(  # type: ignore[no-untyped-def]
    bands, count, x, weight, weights, groups, inner, sums, rows, N: tl.constexpr, K: tl.constexpr
):
    tiles = tl.load(count) * (N // COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        start, size, row, column, left, right = _product(tile, bands, x, weight, N, K, "backward")
        ids = row + tl.arange(0, ROWS)
        share = tl.load(weights + start + ids, mask=ids < size, other=0)[:, None]
        total = tl.zeros((ROWS,), tl.float32)
        for index in tl.static_range(2):
            first = column + 128 * index
            gate = groups.load([start + row, first]).to(tl.float32)
            up = groups.load([start + row, N + first]).to(tl.float32)
            sigmoid = sigmoid_of(gate)
            gradient = (left, right)[index] * sigmoid
            total += tl.sum(gradient * gate * up, 1)
            gradient *= share
            store_ragged(inner, start, size, [row, N + first], (gradient * gate).to(inner.dtype))
            gradient *= up * (1 + gate * (1 - sigmoid))
            store_ragged(inner, start, size, [row, first], gradient.to(inner.dtype))
        tl.store(sums + column // COLUMNS * rows + start + ids, total, mask=ids < size)


@triton.jit  # type: ignore[untyped-decorator]
def _expert_outer_matmul_kernel(  # type: ignore[no-untyped-def]
    sizes, ends, left, right, out, experts, M: tl.constexpr, N: tl.constexpr, ADD: tl.constexpr
):
    each: tl.constexpr = (M // ROWS) * (N // COLUMNS)
    for tile in tl.range(tl.program_id(0), experts * each, tl.num_programs(0), flatten=True):
        expert, place = tile // each, tile % each
        row, column = place // (N // COLUMNS) * ROWS, place % (N // COLUMNS) * COLUMNS
        size = tl.load(sizes + expert)
        start = tl.load(ends + expert) - size
        z = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, tl.maximum(size, 1), DEPTH):
            a = load_ragged(left, start, size, [k, row])
            z = tl.dot(a.T, load_ragged(right, start, size, [k, column]), z)
        first, second = halves(z)
        quarters = halves(first) + halves(second)
        for index in tl.static_range(4):
            corner = [expert * M + row, column + 64 * index]
            if ADD:  # Only this program adds to these, so the order is always the same.
                out.atomic_add(corner, quarters[index].to(out.dtype))
            else:
                out.store(corner, quarters[index].to(out.dtype))


def _cut_tiles(tensor: Tensor, *shape: Any) -> Any:
    return create_ragged_descriptor(tensor.contiguous(), [int(size) for size in shape])


def matmul(bands: Tensor, count: Tensor, x: Tensor, weight: Tensor, backward: bool) -> Tensor:
    """`x @ weight[expert].T`, or with `backward`, `x @ weight[expert]`."""
    out = x.new_empty(len(x), weight.shape[2 if backward else 1])
    part = (DEPTH, COLUMNS) if backward else (COLUMNS, DEPTH)
    _expert_matmul_kernel[program_grid(x)](
        bands, count, tiles_of(x, ROWS, DEPTH), tiles_of(weight.flatten(0, 1), *part),
        _cut_tiles(out, ROWS, 128), out.shape[1], x.shape[1], "backward" if backward else "forward",
        num_warps=8, num_stages=4,
    )  # fmt: skip
    return out


def swiglu_matmul(
    bands: Tensor, count: Tensor, x: Tensor, up: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """v, and g beside u."""
    _, outputs, inputs = up.shape
    values, groups = x.new_empty(len(x), outputs // 2), x.new_empty(len(x), outputs)
    _expert_swiglu_matmul_kernel[program_grid(x)](
        bands, count, tiles_of(x, ROWS, DEPTH),
        tiles_of(up.reshape(-1, outputs // 2, inputs), 2, 128, DEPTH), weights.contiguous(),
        _cut_tiles(values, ROWS, 128), _cut_tiles(groups, ROWS, 128), outputs, inputs,
        num_warps=8, num_stages=4,
    )  # fmt: skip
    return values, groups


def unswiglu_matmul(
    bands: Tensor, count: Tensor, upstream: Tensor, down: Tensor, weights: Tensor, groups: Tensor
) -> tuple[Tensor, Tensor]:
    """dg beside du, and dw."""
    _, outputs, inputs = down.shape
    inner = groups.new_empty(groups.shape)
    sums = groups.new_empty(inputs // int(COLUMNS), len(groups), dtype=torch.float32)
    _expert_unswiglu_matmul_kernel[program_grid(upstream)](
        bands, count, tiles_of(upstream, ROWS, DEPTH), tiles_of(down.flatten(0, 1), DEPTH, COLUMNS),
        weights.contiguous(), tiles_of(groups, ROWS, 128), _cut_tiles(inner, ROWS, 128),
        sums, len(groups), inputs, outputs, num_warps=8, num_stages=3,
    )  # fmt: skip
    return inner, sums.sum(0)


def outer_matmul(sizes: Tensor, left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """Set `out[expert]` to `left.T @ right` over that expert's rows, or with `add`, add it."""
    _expert_outer_matmul_kernel[program_grid(left)](
        sizes, sizes.cumsum(0, dtype=torch.int32), _cut_tiles(left, DEPTH, ROWS),
        _cut_tiles(right, DEPTH, COLUMNS), tiles_of(out.flatten(0, 1), ROWS, 64), *out.shape, add,
        num_warps=8, num_stages=4,
    )  # fmt: skip
