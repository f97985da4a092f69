"""The head's matmul with `exponentiate` (loss.py) inside it, so that logits never reach memory.

A row's largest logit isn't known in time, so its reference is its target's: the powers then add up
to exp(loss), for which bf16 has the range. Rows whose loss is too large for that are done again.
It needs Hopper's copy engine and shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

ROWS, COLUMNS, DEPTH = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
BANDS = tl.constexpr(16)  # Of rows, taken together so that their inputs stay in the L2 cache.
LOG2_E = tl.constexpr(1.4426950408889634)
LARGEST_TOTAL = tl.constexpr(1e26)  # A loss of 60.


@triton.jit  # type: ignore[untyped-decorator]
def _target_kernel(hidden, weight, targets, references, K: tl.constexpr, LANES: tl.constexpr):  # type: ignore[no-untyped-def]
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    a = tl.load(hidden + row * K + lane, mask=lane < K, other=0).to(tl.float32)
    b = tl.load(weight + tl.load(targets + row) * K + lane, mask=lane < K, other=0).to(tl.float32)
    tl.store(references + row, tl.sum(a * b))


@triton.jit
def _logits(hidden, weight, row, column, K):  # type: ignore[no-untyped-def]
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        z = tl.dot(hidden.load([row, k]), weight.load([column, k]).T, z)
    return z


@triton.jit
def _store_powers(z, reference, powers, row, column, valid):  # type: ignore[no-untyped-def]
    """Return their sums. Half a tile at a time leaves more shared memory for loading ahead."""
    halves = z.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
    total = tl.zeros((ROWS,), tl.float32)
    for index in tl.static_range(2):
        start = column + index * (COLUMNS // 2)
        power = tl.exp2(halves[index] * LOG2_E - reference[:, None] * LOG2_E)
        power = tl.where(start + tl.arange(0, COLUMNS // 2)[None, :] < valid, power, 0.0)
        powers.store([row, start], power.to(powers.dtype))
        total += tl.sum(power, 1)
    return total


@triton.jit  # type: ignore[untyped-decorator]
def _head_matmul_kernel(  # type: ignore[no-untyped-def]
    hidden, weight, powers, references, sums, rows, valid, ACROSS: tl.constexpr, K: tl.constexpr
):
    all_bands = tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), all_bands * ACROSS, tl.num_programs(0), flatten=True):
        first, place = tile // (BANDS * ACROSS) * BANDS, tile % (BANDS * ACROSS)
        bands = min(BANDS, all_bands - first)
        row, strip = (first + place % bands) * ROWS, place // bands
        z, ids = _logits(hidden, weight, row, strip * COLUMNS, K), row + tl.arange(0, ROWS)
        reference = tl.load(references + ids, mask=ids < rows, other=0)
        total = _store_powers(z, reference, powers, row, strip * COLUMNS, valid)
        tl.store(sums + strip * rows + ids, total, mask=ids < rows)


@triton.jit  # type: ignore[untyped-decorator]
def _overflow_kernel(  # type: ignore[no-untyped-def]
    hidden, weight, powers, references, totals, rows, valid, ACROSS: tl.constexpr, K: tl.constexpr
):
    """Where a band of rows has too large a total, start again from its largest logits."""
    row = tl.program_id(0) * ROWS
    ids = row + tl.arange(0, ROWS)
    if tl.max(tl.load(totals + ids, mask=ids < rows, other=0)) > LARGEST_TOTAL:
        top, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
        for column in range(0, valid, COLUMNS):
            z = _logits(hidden, weight, row, column, K)
            z = tl.where(column + tl.arange(0, COLUMNS)[None, :] < valid, z, -1e30)
            top = tl.maximum(top, tl.max(z, 1))
        for column in range(0, ACROSS * COLUMNS, COLUMNS):
            z = _logits(hidden, weight, row, column, K)
            total += _store_powers(z, top, powers, row, column, valid)
        tl.store(references + ids, top, mask=ids < rows)
        tl.store(totals + ids, total, mask=ids < rows)


def fill(
    powers: Tensor, hidden: Tensor, weight: Tensor, targets: Tensor, valid: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Fill `powers`. Return each row's target's logit, its reference and its sum."""
    hidden, weight = hidden.contiguous(), weight.contiguous()
    (rows, width), across = hidden.shape, triton.cdiv(len(weight), int(COLUMNS))
    chosen, sums = (
        hidden.new_empty(shape, dtype=torch.float32) for shape in (rows, (across, rows))
    )
    _target_kernel[(rows,)](hidden, weight, targets, chosen, width, triton.next_power_of_2(width))
    shapes = ((hidden, ROWS, DEPTH), (weight, COLUMNS, DEPTH), (powers, ROWS, COLUMNS // 2))
    tiles = [TensorDescriptor.from_tensor(tensor, [int(a), int(b)]) for tensor, a, b in shapes]
    _head_matmul_kernel[(torch.cuda.get_device_properties(hidden.device).multi_processor_count,)](
        *tiles, chosen, sums, rows, valid, across, width, num_warps=8, num_stages=4
    )
    references, totals = chosen.clone(), sums.sum(0)
    _overflow_kernel[(triton.cdiv(rows, int(ROWS)),)](
        *tiles, references, totals, rows, valid, across, width, num_warps=8, num_stages=3
    )
    return chosen, references, totals
