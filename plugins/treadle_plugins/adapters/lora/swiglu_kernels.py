"""The Triton kernels behind feed_forward_in_swiglu.py. `low1` is x A₁ᵀ, and `u2` is dy B₂.

    forward    gate, up = z + low1 B₁ᵀ       h = silu(gate) · up       low2 = h A₂ᵀ
    backward   g = dh + u2 A₂                dz = (g · up · silu'(gate), g · silu(gate))
               u1 = dz B₁                    dB₁ = dzᵀ low1            dA₂ = u2ᵀ h

A program can finish a sum along only one axis. It leaves partial sums along the other, which are
added afterwards in a fixed order, so that results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# A tile's rows and columns, the tiles that a program takes, its warps, and its pipeline's stages.
FORWARD = (64, 64, 28, 4, 3)
BACKWARD = (64, 64, 16, 4, 3)


@triton.jit
def _sigmoid(x):  # type: ignore[no-untyped-def]
    return 0.5 + 0.5 * tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1
    )


@triton.jit
def _adapted(frozen, scale, low, thin):  # type: ignore[no-untyped-def]
    return tl.dot(low, thin, frozen.to(tl.float32) * scale)


@triton.jit  # type: ignore[untyped-decorator]
def _row_scales(scales, first, rows, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    row = first + tl.arange(0, ROWS)
    return tl.load(scales + row, mask=row < rows, other=0)[:, None]


@triton.jit  # type: ignore[untyped-decorator]
def _lora_swiglu_kernel(  # type: ignore[no-untyped-def]
    z, z_scales, low1, b1, a2, h, low2_parts, rows, WIDTH: tl.constexpr, GATES: tl.constexpr,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """A program walks along a band of rows."""
    part, row = tl.program_id(0), tl.program_id(1) * ROWS
    scale = _row_scales(z_scales, row, rows, ROWS)
    low_gate, low_up = low1.load([row, 0]), low1.load([row, RANK])
    low2 = tl.zeros((ROWS, RANK), tl.float32)
    for tile in range(part * TILES, tl.minimum((part + 1) * TILES, WIDTH // COLUMNS)):
        column = tile * COLUMNS
        start = column // GATES * GATES + column
        gate = _adapted(z.load([row, start]), scale, low_gate, b1.load([column, 0]).T)
        up = _adapted(z.load([row, start + GATES]), scale, low_up, b1.load([WIDTH + column, 0]).T)
        value = (gate * _sigmoid(gate) * up).to(h.dtype)
        h.store([row, column], value)
        low2 = tl.dot(value, a2.load([0, column]).T, low2)
    low2_parts.store([part, row, 0], low2[None, :, :])


@triton.jit  # type: ignore[untyped-decorator]
def _lora_unswiglu_kernel(  # type: ignore[no-untyped-def]
    z, z_scales, dh, dh_scales, low1, u2, b1, a2, dz, u1_parts, weight_parts, rows,
    WIDTH: tl.constexpr, GATES: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """A program walks down a strip of columns."""
    strip, part = tl.program_id(0), tl.program_id(1)
    column = strip * COLUMNS
    start = column // GATES * GATES + column
    b_gate, b_up, a = b1.load([column, 0]), b1.load([WIDTH + column, 0]), a2.load([0, column])
    db_gate = tl.zeros((COLUMNS, RANK), tl.float32)
    db_up = tl.zeros((COLUMNS, RANK), tl.float32)
    da = tl.zeros((COLUMNS, RANK), tl.float32)
    for tile in range(part * TILES, tl.minimum((part + 1) * TILES, tl.cdiv(rows, ROWS))):
        row = tile * ROWS
        low_gate, low_up, u = low1.load([row, 0]), low1.load([row, RANK]), u2.load([row, 0])
        scale = _row_scales(z_scales, row, rows, ROWS)
        gate = _adapted(z.load([row, start]), scale, low_gate, b_gate.T)
        up = _adapted(z.load([row, start + GATES]), scale, low_up, b_up.T)
        g = _adapted(dh.load([row, column]), _row_scales(dh_scales, row, rows, ROWS), u, a)
        sigmoid = _sigmoid(gate)
        silu = gate * sigmoid
        d_gate = (g * up * (sigmoid + silu * (1 - sigmoid))).to(dz.dtype)
        d_up, value = (g * silu).to(dz.dtype), (silu * up).to(dz.dtype)
        dz.store([row, start], d_gate)
        dz.store([row, start + GATES], d_up)
        u1_parts.store([strip, row, 0], tl.dot(d_gate, b_gate).to(dz.dtype)[None, :, :])
        u1_parts.store([strip, row, RANK], tl.dot(d_up, b_up).to(dz.dtype)[None, :, :])
        db_gate = tl.dot(d_gate.T, low_gate, db_gate)
        db_up = tl.dot(d_up.T, low_up, db_up)
        da = tl.dot(value.T, u, da)
    place = part * 3 * WIDTH + column + tl.arange(0, COLUMNS)
    sums = weight_parts + place[:, None] * RANK + tl.arange(0, RANK)[None, :]
    tl.store(sums, db_gate)
    tl.store(sums + WIDTH * RANK, db_up)
    tl.store(sums + 2 * WIDTH * RANK, da)


def _tiles(tensor: Tensor, *shape: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor.contiguous(), list(shape))


def forward(
    z: Tensor, z_scales: Tensor, low1: Tensor, b1: Tensor, a2: Tensor, gates: int
) -> tuple[Tensor, Tensor]:
    """h and low2. `b1` is the gates' B stacked on the other."""
    high, wide, tiles, warps, stages = FORWARD
    rows, (rank, width) = len(z), a2.shape
    parts = triton.cdiv(width // wide, tiles)
    h, low2_parts = z.new_empty(rows, width), z.new_empty(parts, rows, rank, dtype=torch.float32)
    _lora_swiglu_kernel[parts, triton.cdiv(rows, high)](
        _tiles(z, high, wide), z_scales, _tiles(low1, high, rank),
        _tiles(b1.flatten(0, 1), wide, rank), _tiles(a2, rank, wide), _tiles(h, high, wide),
        _tiles(low2_parts, 1, high, rank), rows, width, gates, rank, high, wide, tiles,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return h, low2_parts.sum(0).to(z.dtype)


def backward(
    z: Tensor, z_scales: Tensor, dh: Tensor, dh_scales: Tensor,
    low1: Tensor, u2: Tensor, b1: Tensor, a2: Tensor, gates: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """dz, u1, dB₁ and dA₂."""
    high, wide, tiles, warps, stages = BACKWARD
    rows, (rank, width) = len(z), a2.shape
    strips, parts = width // wide, triton.cdiv(rows, high * tiles)
    dz, u1_parts = z.new_empty(z.shape), z.new_empty(strips, rows, 2 * rank)
    weight_parts = z.new_empty(parts, 3, width, rank, dtype=torch.float32)
    _lora_unswiglu_kernel[strips, parts](
        _tiles(z, high, wide), z_scales, _tiles(dh, high, wide), dh_scales,
        _tiles(low1, high, rank), _tiles(u2, high, rank), _tiles(b1.flatten(0, 1), wide, rank),
        _tiles(a2, rank, wide), _tiles(dz, high, wide), _tiles(u1_parts, 1, high, rank),
        weight_parts, rows, width, gates, rank, high, wide, tiles,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    sums = weight_parts.sum(0)
    return dz, u1_parts.sum(0), sums[:2].to(z.dtype, copy=True), sums[2].T.contiguous().to(z.dtype)
