"""The Triton twin of `exponentiate` in loss.py, which reads and writes each logit once.

One program sweeps one row. Its reference is the largest logit of the first block, and not of the
row, which would take a second sweep: bf16 has the range to spare. Only if a later logit is far
larger does the program go back and rescale what it has written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 4096, 4


@triton.jit  # type: ignore[untyped-decorator]
def _loss_kernel(logits, references, totals, columns, valid, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    base, lanes = logits + row * columns, tl.arange(0, BLOCK)
    reference, sums = -1e30, tl.zeros((BLOCK,), tl.float32)
    for first in range(0, columns, BLOCK):
        ids = first + lanes
        x = tl.load(base + ids, mask=ids < columns, other=0).to(tl.float32)
        if first + BLOCK > valid:
            x = tl.where(ids < valid, x, -float("inf"))
        top = tl.max(x)
        if top > reference + 30:
            shrink = tl.exp(reference - top)
            reference, sums = top, sums * shrink
            for earlier in range(0, first, BLOCK):
                written = tl.load(base + earlier + lanes)
                tl.store(base + earlier + lanes, (written * shrink).to(written.dtype))
        powers = tl.exp(x - reference)
        sums += powers
        tl.store(base + ids, powers.to(logits.dtype.element_ty), mask=ids < columns)
    tl.store(references + row, reference)
    tl.store(totals + row, tl.sum(sums))


def exponentiate(logits: Tensor, valid: int) -> tuple[Tensor, Tensor]:
    rows, columns = logits.shape
    references, totals = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    _loss_kernel[(rows,)](logits, references, totals, columns, valid, BLOCK, num_warps=WARPS)
    return references, totals
