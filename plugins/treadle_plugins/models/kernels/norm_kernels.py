"""The Triton kernels behind norm_ops.py and residual_ops.py. Each makes one pass over memory.

With means over a row, and without the terms in brackets for RMSNorm:

    forward    s = x + dropout(y),  c = s [- mean(s)],  u = c / sqrt(mean(c²) + eps)
               n = u weight [+ bias]
    backward   g = dn weight,  dx = bypass + (g [- mean(g)] - u mean(g u)) / sqrt(mean(c²) + eps)
               dy = dropout(dx),  dweight = sum over rows of dn u,  [dbias = sum over rows of dn]

`bypass` is the gradient that s has from its other uses. Dropout's mask follows from a seed and each
element's place, so the backward pass draws it again and nothing is stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS, WIDE_PROGRAMS = 1056, 264  # Each writes its own sums, which are dear for wide rows.
TILE = 2048  # Elements, in whole rows.
DRAWS = tl.constexpr(65_536)  # Each element gets 16 random bits.


@triton.jit  # type: ignore[untyped-decorator]
def _dropout(values, seed, row, DROPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    """Zero the elements that draw less than DROPPED. One call of Philox serves eight of them."""
    eighth: tl.constexpr = values.shape[1] // 8
    a, b, c, d = tl.randint4x(tl.load(seed), row * eighth + tl.arange(0, eighth)[None, :])
    words = tl.join(tl.join(a, b), tl.join(c, d)).to(tl.uint32, bitcast=True)
    draws = tl.join(words & 0xFFFF, words >> 16).reshape(values.shape)
    return tl.where(draws >= DROPPED, values * (DRAWS / (DRAWS - DROPPED)), 0.0)


@triton.jit  # type: ignore[untyped-decorator]
def _add_kernel(  # type: ignore[no-untyped-def]
    xs, ys, seed, weight, bias, sums, normed, rows, eps,
    WIDTH: tl.constexpr, DROPPED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    place, inside = row * WIDTH + lane, (row < rows) & (lane < WIDTH)
    s = tl.load(ys + place, mask=inside, other=0).to(tl.float32)
    if seed is not None:
        s = _dropout(s, seed, row, DROPPED)
    if xs is not None:
        s += tl.load(xs + place, mask=inside, other=0).to(tl.float32)
    rounded = s.to(sums.dtype.element_ty)  # The backward pass will see only this.
    tl.store(sums + place, rounded, mask=inside)
    if normed is not None:
        s = rounded.to(tl.float32)
        c = tl.where(inside, s - tl.sum(s, 1, keep_dims=True) / WIDTH, 0.0)
        n = c * tl.rsqrt(tl.sum(c * c, 1, keep_dims=True) / WIDTH + eps)
        n *= tl.load(weight + lane, mask=lane < WIDTH).to(tl.float32)
        n += tl.load(bias + lane, mask=lane < WIDTH).to(tl.float32)
        tl.store(normed + place, n, mask=inside)


@triton.jit  # type: ignore[untyped-decorator]
def _norm_kernel(  # type: ignore[no-untyped-def]
    inputs, weight, upstream, bypass, seed, gradients, dropped, sums, rows, eps,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, DROPPED: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program takes every tile that is a whole grid apart, and sums their weight gradients."""
    program, lane = tl.program_id(0), tl.arange(0, LANES)
    gain = tl.load(weight + lane, mask=lane < WIDTH, other=0).to(tl.float32)[None, :]
    weight_sum, bias_sum = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    for first in tl.range(program * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        place, inside = row * WIDTH + lane[None, :], (row < rows) & (lane < WIDTH)[None, :]
        x = tl.load(inputs + place, mask=inside, other=0).to(tl.float32)
        above = tl.load(upstream + place, mask=inside, other=0).to(tl.float32)
        gradient = above * gain
        if CENTRED:
            x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
            gradient -= tl.sum(gradient, 1, keep_dims=True) / WIDTH
            bias_sum += above
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        x *= inverse
        weight_sum += above * x
        gradient -= x * (tl.sum(gradient * x, 1, keep_dims=True) / WIDTH)
        gradient *= inverse
        if bypass is not None:
            gradient += tl.load(bypass + place, mask=inside, other=0).to(tl.float32)
        tl.store(gradients + place, gradient, mask=inside)
        if seed is not None:
            tl.store(dropped + place, _dropout(gradient, seed, row, DROPPED), mask=inside)
    sums += program * (1 + CENTRED) * WIDTH + lane
    tl.store(sums, tl.sum(weight_sum, 0), mask=lane < WIDTH)
    if CENTRED:
        tl.store(sums + WIDTH, tl.sum(bias_sum, 0), mask=lane < WIDTH)


def _tiling(x: Tensor) -> tuple[int, int, int, int]:
    """The rows of `x`, and a tile's rows, lanes and warps."""
    lanes = max(8, triton.next_power_of_2(x.shape[-1]))
    together = max(1, TILE // lanes)
    return x.numel() // x.shape[-1], together, lanes, min(16, together * lanes // 512)


def _dropped_draws(rate: float) -> int:
    return min(round(rate * int(DRAWS)), int(DRAWS) - 1)


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def add(
    x: Tensor | None, y: Tensor, seed: Tensor | None, rate: float, sums: Tensor,
    normed: Tensor | None = None, weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 0.0,
) -> None:  # fmt: skip
    """Fill `sums` with s and, if it is given, `normed` with LayerNorm's n."""
    rows, together, lanes, warps = _tiling(y)
    _add_kernel[(triton.cdiv(rows, together),)](
        *_contiguous(x, y, seed, weight, bias), sums, normed, rows, eps,
        y.shape[-1], _dropped_draws(rate), together, lanes, num_warps=warps,
    )  # fmt: skip


def backward(
    s: Tensor, weight: Tensor, upstream: Tensor, bypass: Tensor | None, eps: float, centred: bool,
    seed: Tensor | None = None, rate: float = 0.0, dropped: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return dx, and dweight above dbias. Given a `seed`, also fill `dropped` with dy."""
    rows, together, lanes, warps = _tiling(s)
    programs = min(PROGRAMS if lanes <= TILE else WIDE_PROGRAMS, triton.cdiv(rows, 4 * together))
    gradient = s.new_empty(s.shape)
    sums = s.new_empty(programs, 1 + centred, len(weight), dtype=torch.float32)
    _norm_kernel[(programs,)](
        *_contiguous(s, weight, upstream, bypass, seed), gradient, dropped, sums, rows, eps,
        len(weight), int(centred), _dropped_draws(rate), together, lanes,
        3 if lanes <= 4096 else 1, num_warps=warps,
    )  # fmt: skip
    return gradient, sums.sum(0).to(weight.dtype)
