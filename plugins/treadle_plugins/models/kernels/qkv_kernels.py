"""The Triton kernel behind qkv_ops.py.

joined[token, head] = q[token, head], k[token, head] and v[token, head], side by side
sums = the sum of `joined` over tokens
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS, ROWS, LANES = 176, 16, 128


@triton.jit  # type: ignore[untyped-decorator]
def _join_kernel(  # type: ignore[no-untyped-def]
    q, k, v, joined, sums, rows,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A program takes one strip of columns from one of the three, and every few tiles of rows."""
    part, program = tl.program_id(0) % 3, tl.program_id(1)
    source = q
    if part == 1:
        source = k
    if part == 2:
        source = v
    lane = tl.program_id(0) // 3 * LANES + tl.arange(0, LANES)
    column = lane + (lane // HEAD * 2 + part) * HEAD
    total = tl.zeros((ROWS, LANES), tl.float32)
    for first in tl.range(program * ROWS, rows, tl.num_programs(1) * ROWS, num_stages=3):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (row < rows) & (lane < WIDTH)[None, :]
        values = tl.load(source + row * WIDTH + lane[None, :], mask=inside, other=0)
        tl.store(joined + row * (3 * WIDTH) + column[None, :], values, mask=inside)
        total += values.to(tl.float32)
    tl.store(sums + program * (3 * WIDTH) + column, tl.sum(total, 0), mask=lane < WIDTH)


def join(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    sequences, tokens, heads, head_width = q.shape
    rows, width = sequences * tokens, heads * head_width
    programs = min(PROGRAMS, triton.cdiv(rows, ROWS))
    joined = q.new_empty(rows, 3 * width)
    sums = q.new_empty(programs, 3 * width, dtype=torch.float32)
    _join_kernel[(3 * triton.cdiv(width, LANES), programs)](
        q.contiguous(), k.contiguous(), v.contiguous(), joined, sums, rows,
        width, head_width, ROWS, LANES,
    )  # fmt: skip
    return joined, sums.sum(0).to(q.dtype)
