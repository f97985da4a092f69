"""The Triton kernels behind feed_forward.py, whose names they use. `low1` is x A₁ᵀ, `u2` is dy B₂.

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

# A tile's rows and columns, the tiles that a program takes, its warps, and its pipeline's stages.
FORWARD = (64, 64, 14, 4, 3)
BACKWARD = (64, 64, 16, 4, 2)


@triton.jit  # type: ignore[untyped-decorator]
def _gate_and_up(  # type: ignore[no-untyped-def]
    z_tile, inside, scale, low_gate, low_up, b_gate, b_up, GATES: tl.constexpr
):
    gate = tl.load(z_tile, mask=inside, other=0).to(tl.float32) * scale
    up = tl.load(z_tile + GATES, mask=inside, other=0).to(tl.float32) * scale
    return tl.dot(low_gate, tl.trans(b_gate), gate), tl.dot(low_up, tl.trans(b_up), up)


@triton.jit  # type: ignore[untyped-decorator]
def _lora_swiglu_kernel(  # type: ignore[no-untyped-def]
    z, z_scales, low1, b1, a2, h, low2_parts, rows, WIDTH: tl.constexpr, GATES: tl.constexpr,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """A program walks along a band of rows."""
    part = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside, rank, across = row < rows, tl.arange(0, RANK)[None, :], tl.arange(0, COLUMNS)
    scale = tl.load(z_scales + row, mask=inside, other=0)
    low_gate = tl.load(low1 + row * 2 * RANK + rank, mask=inside, other=0)
    low_up = tl.load(low1 + row * 2 * RANK + RANK + rank, mask=inside, other=0)
    low2 = tl.zeros((ROWS, RANK), tl.float32)
    for tile in range(part * TILES, tl.minimum((part + 1) * TILES, WIDTH // COLUMNS)):
        first = tile * COLUMNS
        column = first + across
        b_gate = tl.load(b1 + column[:, None] * RANK + rank)
        b_up = tl.load(b1 + (WIDTH + column[:, None]) * RANK + rank)
        z_tile = z + row * 2 * WIDTH + first // GATES * GATES + column[None, :]
        gate, up = _gate_and_up(z_tile, inside, scale, low_gate, low_up, b_gate, b_up, GATES)
        value = (gate * tl.sigmoid(gate) * up).to(h.dtype.element_ty)
        tl.store(h + row * WIDTH + column[None, :], value, mask=inside)
        low2 = tl.dot(value, tl.load(a2 + rank * WIDTH + column[:, None]), low2)
    tl.store(low2_parts + (part * rows + row) * RANK + rank, low2, mask=inside)


@triton.jit  # type: ignore[untyped-decorator]
def _lora_unswiglu_kernel(  # type: ignore[no-untyped-def]
    z, z_scales, dh, dh_scales, low1, u2, b1, a2, dz, u1_parts, weight_parts, rows,
    WIDTH: tl.constexpr, GATES: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """A program walks down a strip of columns."""
    strip, part = tl.program_id(0), tl.program_id(1)
    column, rank = strip * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANK)[None, :]
    z_column = strip * COLUMNS // GATES * GATES + column[None, :]
    b_gate = tl.load(b1 + column[:, None] * RANK + rank)
    b_up = tl.load(b1 + (WIDTH + column[:, None]) * RANK + rank)
    a = tl.load(a2 + tl.arange(0, RANK)[:, None] * WIDTH + column[None, :])
    db_gate = tl.zeros((COLUMNS, RANK), tl.float32)
    db_up = tl.zeros((COLUMNS, RANK), tl.float32)
    da = tl.zeros((COLUMNS, RANK), tl.float32)
    narrow = dz.dtype.element_ty
    for tile in range(part * TILES, tl.minimum((part + 1) * TILES, tl.cdiv(rows, ROWS))):
        row = (tile * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = row < rows
        low_gate = tl.load(low1 + row * 2 * RANK + rank, mask=inside, other=0)
        low_up = tl.load(low1 + row * 2 * RANK + RANK + rank, mask=inside, other=0)
        u = tl.load(u2 + row * RANK + rank, mask=inside, other=0)
        scale = tl.load(z_scales + row, mask=inside, other=0)
        place = row * 2 * WIDTH + z_column
        gate, up = _gate_and_up(z + place, inside, scale, low_gate, low_up, b_gate, b_up, GATES)
        g = tl.load(dh + row * WIDTH + column[None, :], mask=inside, other=0).to(tl.float32)
        g = tl.dot(u, a, g * tl.load(dh_scales + row, mask=inside, other=0))
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        d_gate = (g * up * (sigmoid + silu * (1 - sigmoid))).to(narrow)
        d_up = (g * silu).to(narrow)
        tl.store(dz + place, d_gate, mask=inside)
        tl.store(dz + place + GATES, d_up, mask=inside)
        u1_tile = u1_parts + (strip.to(tl.int64) * rows + row) * 2 * RANK + rank
        tl.store(u1_tile, tl.dot(d_gate, b_gate).to(narrow), mask=inside)
        tl.store(u1_tile + RANK, tl.dot(d_up, b_up).to(narrow), mask=inside)
        db_gate = tl.dot(tl.trans(d_gate), low_gate, db_gate)
        db_up = tl.dot(tl.trans(d_up), low_up, db_up)
        da = tl.dot(tl.trans((silu * up).to(narrow)), u, da)
    sums = weight_parts + (part * 3 * WIDTH + column[:, None]) * RANK + rank
    tl.store(sums, db_gate)
    tl.store(sums + WIDTH * RANK, db_up)
    tl.store(sums + 2 * WIDTH * RANK, da)


def forward(
    z: Tensor, z_scales: Tensor, low1: Tensor, b1: Tensor, a2: Tensor, gates: int
) -> tuple[Tensor, Tensor]:
    """h and low2. `b1` is the gates' B stacked on the other."""
    tile_rows, tile_columns, tiles, warps, stages = FORWARD
    rows, (rank, width) = len(z), a2.shape
    parts = triton.cdiv(width // tile_columns, tiles)
    h, low2_parts = z.new_empty(rows, width), z.new_empty(parts, rows, rank, dtype=torch.float32)
    _lora_swiglu_kernel[parts, triton.cdiv(rows, tile_rows)](
        *(tensor.contiguous() for tensor in (z, z_scales, low1, b1, a2)), h, low2_parts,
        rows, width, gates, rank, tile_rows, tile_columns, tiles,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return h, low2_parts.sum(0).to(z.dtype)


def backward(
    z: Tensor, z_scales: Tensor, dh: Tensor, dh_scales: Tensor,
    low1: Tensor, u2: Tensor, b1: Tensor, a2: Tensor, gates: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """dz, u1, dB₁ and dA₂."""
    tile_rows, tile_columns, tiles, warps, stages = BACKWARD
    rows, (rank, width) = len(z), a2.shape
    strips, parts = width // tile_columns, triton.cdiv(rows, tile_rows * tiles)
    dz, u1_parts = z.new_empty(z.shape), z.new_empty(strips, rows, 2 * rank)
    weight_parts = z.new_empty(parts, 3, width, rank, dtype=torch.float32)
    _lora_unswiglu_kernel[strips, parts](
        *(tensor.contiguous() for tensor in (z, z_scales, dh, dh_scales, low1, u2, b1, a2)),
        dz, u1_parts, weight_parts, rows, width, gates, rank, tile_rows, tile_columns, tiles,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    sums = weight_parts.sum(0)
    return dz, u1_parts.sum(0), sums[:2].to(z.dtype, copy=True), sums[2].T.contiguous().to(z.dtype)
