"""Triton twins of `row_statistics` and `row_gradient` in loss.py, and the two in one launch.

One program takes one row. Its second sweep finds the row still in the L2 cache, so the logits are
read from memory once and written once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit  # type: ignore[untyped-decorator]
def _kernel(  # type: ignore[no-untyped-def]
    logits, targets, factors, log_totals, chosen, columns, valid,
    BLOCK: tl.constexpr, STATISTICS: tl.constexpr, GRADIENT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    base = logits + row * columns
    target = tl.load(targets + row).to(tl.int32)
    if STATISTICS:
        top, total = -1e30, 0.0
        for first in range(0, columns, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            x = tl.load(base + ids, mask=ids < columns, other=0, eviction_policy="evict_last")
            x = tl.where(ids < valid, x.to(tl.float32), -float("inf"))
            new_top = tl.maximum(top, tl.max(x))
            total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
            top = new_top
        log_total = top + tl.log(total)
        here = (target >= 0) & (target < valid)
        tl.store(log_totals + row, log_total)
        tl.store(chosen + row, tl.load(base + target, mask=here, other=0).to(tl.float32))
        tl.debug_barrier()  # The target's logit is read before any thread overwrites it.
    else:
        log_total = tl.load(log_totals + row)
    if GRADIENT:
        factor = tl.load(factors + row)
        for first in range(0, columns, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            x = tl.load(base + ids, mask=ids < columns, other=0, eviction_policy="evict_first")
            gradient = tl.exp(x.to(tl.float32) - log_total) - tl.where(ids == target, 1.0, 0.0)
            gradient = tl.where(ids < valid, gradient * factor, 0.0)
            tl.store(base + ids, gradient.to(logits.dtype.element_ty), mask=ids < columns)


BLOCK, WARPS = 16_384, 16


def _launch(logits: Tensor, valid: int, *rows: Tensor, **sweeps: Any) -> None:
    columns = logits.shape[1]
    block = min(BLOCK, triton.next_power_of_2(columns))
    _kernel[(len(logits),)](logits, *rows, columns, valid, BLOCK=block, num_warps=WARPS, **sweeps)


def _per_row(logits: Tensor) -> Tensor:
    return logits.new_empty(len(logits), dtype=torch.float32)


def loss_and_gradient(logits: Tensor, valid: int, targets: Tensor, factors: Tensor) -> Tensor:
    log_total, chosen = _per_row(logits), _per_row(logits)
    _launch(logits, valid, targets, factors, log_total, chosen, STATISTICS=True, GRADIENT=True)
    return log_total - chosen


def statistics(logits: Tensor, valid: int, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_total, chosen = _per_row(logits), _per_row(logits)
    _launch(logits, valid, targets, chosen, log_total, chosen, STATISTICS=True, GRADIENT=False)
    return log_total, chosen


def gradient(
    logits: Tensor, valid: int, targets: Tensor, factors: Tensor, log_total: Tensor
) -> None:
    _launch(logits, valid, targets, factors, log_total, log_total, STATISTICS=False, GRADIENT=True)
