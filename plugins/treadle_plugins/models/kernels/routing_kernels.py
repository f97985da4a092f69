"""The Triton kernels behind `mix` in expert_ops.py. Token t has the rows `places[t]`.

    spread    rows[places[t, j]] = tokens[t], for each j
    collect   tokens[t] = sum over j of rows[places[t, j]]

The compiler's own kernel for the sum reaches under a third of the memory bandwidth.
"""

import triton
import triton.language as tl
from torch import Tensor

LANES = tl.constexpr(1024)


@triton.jit  # type: ignore[untyped-decorator]
def _route_kernel(  # type: ignore[no-untyped-def]
    tokens, rows, places, WIDTH: tl.constexpr, ACTIVE: tl.constexpr, COLLECT: tl.constexpr
):
    across: tl.constexpr = (WIDTH + LANES - 1) // LANES
    token = (tl.program_id(0) // across).to(tl.int64)
    lane = tl.program_id(0) % across * LANES + tl.arange(0, LANES)
    own, inside = tokens + token * WIDTH + lane, lane < WIDTH
    value = tl.zeros((LANES,), tl.float32) if COLLECT else tl.load(own, mask=inside)
    for choice in tl.static_range(ACTIVE):
        row = rows + tl.load(places + token * ACTIVE + choice) * WIDTH + lane
        if COLLECT:
            value += tl.load(row, mask=inside).to(tl.float32)
        else:
            tl.store(row, value, mask=inside)
    if COLLECT:
        tl.store(own, value, mask=inside)


def route(tokens: Tensor, rows: Tensor, places: Tensor, collect: bool) -> None:
    """Fill `rows` from `tokens`, or with `collect` the reverse."""
    count, width = tokens.shape
    _route_kernel[(count * triton.cdiv(width, int(LANES)),)](
        tokens.contiguous(), rows.contiguous(), places.contiguous(), width, places.shape[1], collect
    )
