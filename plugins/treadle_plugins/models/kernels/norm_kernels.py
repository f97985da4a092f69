"""The Triton kernel behind norm_ops.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 1056
TILE = 2048  # Elements, in whole rows.


@triton.jit  # type: ignore[untyped-decorator]
def _norm_kernel(  # type: ignore[no-untyped-def]
    inputs, weight, upstream, bypass, gradients, sums, rows, eps, WIDTH: tl.constexpr,
    CENTRED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, STAGES: tl.constexpr,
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
        around = tl.load(bypass + place, mask=inside, other=0).to(tl.float32)
        gradient = above * gain
        if CENTRED:
            x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
            gradient -= tl.sum(gradient, 1, keep_dims=True) / WIDTH
            bias_sum += above
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        x *= inverse
        weight_sum += above * x
        gradient -= x * (tl.sum(gradient * x, 1, keep_dims=True) / WIDTH)
        tl.store(gradients + place, around + gradient * inverse, mask=inside)
    sums += program * (1 + CENTRED) * WIDTH + lane
    tl.store(sums, tl.sum(weight_sum, 0), mask=lane < WIDTH)
    if CENTRED:
        tl.store(sums + WIDTH, tl.sum(bias_sum, 0), mask=lane < WIDTH)


def backward(
    x: Tensor, weight: Tensor, upstream: Tensor, bypass: Tensor, eps: float, centred: bool
) -> tuple[Tensor, Tensor]:
    width = len(weight)
    rows, lanes = x.numel() // width, triton.next_power_of_2(width)
    together = max(1, TILE // lanes)
    programs = min(PROGRAMS, triton.cdiv(rows, 4 * together))
    gradient = x.new_empty(x.shape)
    sums = x.new_empty(programs, 1 + centred, width, dtype=torch.float32)
    _norm_kernel[(programs,)](
        *(tensor.contiguous() for tensor in (x, weight, upstream, bypass)), gradient, sums,
        rows, eps, width, int(centred), together, lanes, 3 if lanes <= 4096 else 1,
        num_warps=min(16, together * lanes // 512),
    )  # fmt: skip
    return gradient, sums.sum(0).to(weight.dtype)
