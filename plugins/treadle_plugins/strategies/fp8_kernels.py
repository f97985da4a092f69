"""The Triton kernels behind fp8_ops.py, fp8_swiglu.py and fp8_head.py, which have the formulas."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle_plugins.strategies.fp8_ops import GRADIENTS, LEAST_PEAK, VALUES

SWEEP = (8192, 8)  # Elements that a program reads, and its warps.
TILE = (64, 128, 4)  # Rows, columns and warps.
SWIGLU_TILE = (64, 64, 4)
ERRORS_TILE = (128, 64, 4)
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)
_LARGEST_VALUE = tl.constexpr(torch.finfo(VALUES).max)
_LARGEST_GRADIENT = tl.constexpr(torch.finfo(GRADIENTS).max)
_CAST_FOUR = """{
    .reg .b16 low, high;
    cvt.rn.satfinite.TYPEx2.f32 low, $2, $1;
    cvt.rn.satfinite.TYPEx2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}"""
_CAST_E4M3 = tl.constexpr(_CAST_FOUR.replace("TYPE", "e4m3"))
_CAST_E5M2 = tl.constexpr(_CAST_FOUR.replace("TYPE", "e5m2"))


@triton.jit  # type: ignore[untyped-decorator]
def _tile(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The rows and columns of this program's tile."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column.to(tl.int64)


@triton.jit  # type: ignore[untyped-decorator]
def _to_fp8(x, TYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    """`x.to(TYPE)`, four values at a time, for a result that is stored straight and transposed.

    Triton casts in pairs. If a pair is then used both whole and byte by byte, the assembler of
    CUDA 12.8, which Triton 3.6 ships, can take one of its bytes from the wrong register.
    """
    cast: tl.constexpr = _CAST_E5M2 if tl.float8e5 == TYPE else _CAST_E4M3
    packed = tl.inline_asm_elementwise(cast, "=r,f,f,f,f", [x], tl.int8, True, 4)
    return packed.to(TYPE, bitcast=True)


def _tiles(x: Tensor, rows: int, columns: int) -> tuple[int]:
    height, width = x.shape
    return (math.ceil(height / rows) * math.ceil(width / columns),)  # Quicker than triton.cdiv.


@triton.jit  # type: ignore[untyped-decorator]
def _fp8_peak_kernel(x, peak, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    # From the end, which was written last and so is still in the cache.
    block = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    index = block * BLOCK + tl.arange(0, BLOCK)
    largest = tl.max(tl.abs(tl.load(x + index, mask=index < count, other=0).to(tl.float32)))
    if largest > tl.load(peak):
        tl.atomic_max(peak, largest, sem="relaxed")


@triton.jit  # type: ignore[untyped-decorator]
def _fp8_cast_kernel(  # type: ignore[no-untyped-def]
    x, peak, straight, transposed, scale, rows, WIDTH: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = _tile(WIDTH, ROWS, COLUMNS)
    inside = (row < rows) & (column < WIDTH)
    scaled = tl.load(x + row * WIDTH + column, mask=inside).to(tl.float32)
    scaled *= tl.div_rn(LIMIT, tl.load(peak))
    if straight is not None:
        tl.store(straight + row * WIDTH + column, scaled, mask=inside)
    if transposed is not None:
        tl.store(transposed + column * rows + row, scaled, mask=inside)
    if tl.program_id(0) == 0:
        tl.store(scale, tl.load(peak) / LIMIT)


def peak_of(x: Tensor) -> Tensor:
    block, warps = SWEEP
    peak = x.new_full((), LEAST_PEAK, dtype=torch.float32)
    _fp8_peak_kernel[(math.ceil(x.numel() / block),)](x, peak, x.numel(), block, num_warps=warps)
    return peak


def cast(
    x: Tensor, peak: Tensor, dtype: torch.dtype,
    straight: Tensor | None, transposed: Tensor | None, scale: Tensor,
) -> None:  # fmt: skip
    """Fill `scale`, and either or both of the two with `x` over that."""
    rows, columns, warps = TILE
    _fp8_cast_kernel[_tiles(x, rows, columns)](
        x, peak, straight, transposed, scale, *x.shape, torch.finfo(dtype).max, rows, columns,
        num_warps=warps,
    )  # fmt: skip


@triton.jit  # type: ignore[untyped-decorator]
def _fp8_swiglu_kernel(  # type: ignore[no-untyped-def]
    groups, values, peaks, bounds, WIDTH: tl.constexpr, GATES: tl.constexpr, LANES: tl.constexpr
):
    """One program for each row."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    gates = groups + row * (2 * WIDTH) + lane + lane // GATES * GATES
    gate = tl.load(gates, mask=lane < WIDTH, other=0).to(tl.float32)
    up = tl.load(gates + GATES, mask=lane < WIDTH, other=0).to(tl.float32)
    silu = gate * tl.sigmoid(gate)
    value = silu * up
    peak = tl.maximum(tl.max(tl.abs(value)), _LEAST_PEAK)
    bound = tl.maximum(tl.max(tl.maximum(1.1 * tl.abs(up), tl.abs(silu))), _LEAST_PEAK)
    tl.store(values + row * WIDTH + lane, value * (_LARGEST_VALUE / peak), mask=lane < WIDTH)
    tl.store(peaks + row, peak)
    tl.store(bounds + row, bound)


def swiglu(groups: Tensor, gates: int, values: Tensor, peaks: Tensor, bounds: Tensor) -> None:
    lanes = triton.next_power_of_2(values.shape[1])
    _fp8_swiglu_kernel[(len(groups),)](
        groups, values, peaks, bounds, values.shape[1], gates, lanes,
        num_warps=max(1, min(16, lanes // 1024)),
    )  # fmt: skip


@triton.jit  # type: ignore[untyped-decorator]
def _fp8_unswiglu_kernel(  # type: ignore[no-untyped-def]
    groups, upstream, values_peak, inner_peak, inner, inner_transposed, values_transposed, rows,
    WIDTH: tl.constexpr, GATES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = _tile(WIDTH, ROWS, COLUMNS)
    inside = (row < rows) & (column < WIDTH)
    gate_column = column + column // GATES * GATES
    place = row * (2 * WIDTH) + gate_column
    gate = tl.load(groups + place, mask=inside).to(tl.float32)
    up = tl.load(groups + place + GATES, mask=inside).to(tl.float32)
    above = tl.load(upstream + row * WIDTH + column, mask=inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    above *= sigmoid * (_LARGEST_GRADIENT / tl.load(inner_peak))
    value = _to_fp8(gate * sigmoid * up * (_LARGEST_VALUE / tl.load(values_peak)), tl.float8e4nv)
    gate_grad = _to_fp8(above * up * (1 + gate * (1 - sigmoid)), tl.float8e5)
    up_grad = _to_fp8(above * gate, tl.float8e5)
    tl.store(inner + place, gate_grad, mask=inside)
    tl.store(inner + place + GATES, up_grad, mask=inside)
    tl.store(inner_transposed + gate_column * rows + row, gate_grad, mask=inside)
    tl.store(inner_transposed + (gate_column + GATES) * rows + row, up_grad, mask=inside)
    tl.store(values_transposed + column * rows + row, value, mask=inside)


def swiglu_backward(
    groups: Tensor, gates: int, upstream: Tensor, values_peak: Tensor, inner_peak: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """In FP8: the gradient of `groups`, its transpose, and the transpose of the activations."""
    rows, columns, warps = SWIGLU_TILE
    results = (
        groups.new_empty(groups.shape, dtype=GRADIENTS),
        groups.new_empty(groups.shape[::-1], dtype=GRADIENTS),
        groups.new_empty(upstream.shape[::-1], dtype=VALUES),
    )
    _fp8_unswiglu_kernel[_tiles(upstream, rows, columns)](
        groups, upstream, values_peak, inner_peak, *results, *upstream.shape, gates, rows, columns,
        num_warps=warps,
    )  # fmt: skip
    return results


@triton.jit  # type: ignore[untyped-decorator]
def _fp8_log_sum_kernel(  # type: ignore[no-untyped-def]
    logits, log_sums, valid, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """One program for each row. It rescales its sums whenever it meets a larger logit."""
    row = tl.program_id(0).to(tl.int64)
    top, sums = -1e30, tl.zeros((BLOCK,), tl.float32)
    for first in tl.range(0, WIDTH, BLOCK, num_stages=3):
        ids = first + tl.arange(0, BLOCK)
        z = tl.load(logits + row * WIDTH + ids, mask=ids < WIDTH, other=0).to(tl.float32)
        z = tl.where(ids < valid, z, -float("inf"))
        new_top = tl.maximum(top, tl.max(z))
        sums = sums * tl.exp(top - new_top) + tl.exp(z - new_top)
        top = new_top
    tl.store(log_sums + row, top + tl.log(tl.sum(sums)))


@triton.jit  # type: ignore[untyped-decorator]
def _fp8_errors_kernel(  # type: ignore[no-untyped-def]
    logits, log_sums, targets, straight, transposed, stride, valid, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = _tile(WIDTH, ROWS, COLUMNS)
    inside = (row < rows) & (column < WIDTH)
    z = tl.load(logits + row * WIDTH + column, mask=inside).to(tl.float32)
    token = row.reshape(ROWS)
    log_sum = tl.load(log_sums + token, mask=token < rows)[:, None]
    target = tl.load(targets + token, mask=token < rows).to(tl.int32)[:, None]
    softmax = tl.where(column < valid, tl.exp(z - log_sum), 0.0)
    is_target = column.to(tl.int32) == target
    errors = _to_fp8(tl.where(is_target, softmax - 1, softmax) * _LARGEST_GRADIENT, tl.float8e5)
    tl.store(straight + row * WIDTH + column, errors, mask=inside)
    tl.store(transposed + column * stride + row, errors, mask=inside)


def softmax_errors(
    logits: Tensor, targets: Tensor, valid: int, transposed: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's logsumexp, and its softmax less its one-hot target, also put in `transposed`."""
    log_sums = logits.new_empty(len(logits), dtype=torch.float32)
    _fp8_log_sum_kernel[(len(logits),)](logits, log_sums, valid, logits.shape[1], 4096)
    rows, columns, warps = ERRORS_TILE
    straight = torch.empty_like(logits, dtype=GRADIENTS)
    _fp8_errors_kernel[_tiles(logits, rows, columns)](
        logits, log_sums, targets, straight, transposed, transposed.stride(0), valid,
        *logits.shape, rows, columns, num_warps=warps,
    )  # fmt: skip
    return log_sums, straight
