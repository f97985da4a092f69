"""The Triton kernels behind llama_ops.py. Each makes one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit  # type: ignore[untyped-decorator]
def _rotary_kernel(  # type: ignore[no-untyped-def]
    groups, q, k, v, cosines, sines, GROUPS: tl.constexpr, QUERIES: tl.constexpr,
    HALF: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """One program for each token. Its rows are the heads, in the fused order."""
    token = tl.program_id(0).to(tl.int64)
    head, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    group, place = token * GROUPS + head // (QUERIES + 2), head % (QUERIES + 2)
    inside = (head < GROUPS * (QUERIES + 2)) & (lane < HALF)
    is_q, is_k = inside & (place < QUERIES), inside & (place == QUERIES)
    is_v = inside & (place > QUERIES)
    fused = groups + (token * GROUPS * (QUERIES + 2) + head) * (2 * HALF) + lane
    q += (group * QUERIES + place) * (2 * HALF) + lane
    k += group * (2 * HALF) + lane
    v += group * (2 * HALF) + lane
    cos = tl.where(is_v, 1.0, tl.load(cosines + token * HALF + lane, mask=lane < HALF))
    sin = tl.where(is_v, 0.0, tl.load(sines + token * HALF + lane, mask=lane < HALF))
    if BACKWARD:
        a = _load_one_of(q, k, v, is_q, is_k, is_v)
        b = _load_one_of(q + HALF, k + HALF, v + HALF, is_q, is_k, is_v)
        tl.store(fused, a * cos + b * sin, mask=inside)
        tl.store(fused + HALF, b * cos - a * sin, mask=inside)
    else:
        a = tl.load(fused, mask=inside).to(tl.float32)
        b = tl.load(fused + HALF, mask=inside).to(tl.float32)
        _store_one_of(a * cos - b * sin, q, k, v, is_q, is_k, is_v)
        _store_one_of(b * cos + a * sin, q + HALF, k + HALF, v + HALF, is_q, is_k, is_v)


@triton.jit
def _load_one_of(q, k, v, is_q, is_k, is_v):  # type: ignore[no-untyped-def]
    other = tl.where(is_k, tl.load(k, mask=is_k), tl.load(v, mask=is_v))
    return tl.where(is_q, tl.load(q, mask=is_q), other).to(tl.float32)


@triton.jit
def _store_one_of(value, q, k, v, is_q, is_k, is_v):  # type: ignore[no-untyped-def]
    tl.store(q, value, mask=is_q)
    tl.store(k, value, mask=is_k)
    tl.store(v, value, mask=is_v)


def rotary(
    groups: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, backward: bool
) -> None:
    """Fill `q`, `k` and `v` from `groups`, or with `backward` the reverse."""
    sequences, tokens, count, members, width = groups.shape
    tensors = [tensor.contiguous() for tensor in (groups, q, k, v, cos, sin)]
    rows, lanes = triton.next_power_of_2(count * members), triton.next_power_of_2(width // 2)
    _rotary_kernel[(sequences * tokens,)](
        *tensors, count, members - 2, width // 2, rows, lanes, backward,
        num_warps=max(1, min(16, rows * lanes // 256)),
    )  # fmt: skip


@triton.jit  # type: ignore[untyped-decorator]
def _swiglu_kernel(  # type: ignore[no-untyped-def]
    groups, halves, gradients, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr
):
    across: tl.constexpr = (WIDTH + LANES - 1) // LANES
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.program_id(0) % across * LANES + tl.arange(0, LANES)[None, :]
    inside, half, whole = (row < rows) & (lane < WIDTH), row * WIDTH + lane, 2 * row * WIDTH + lane
    gate = tl.load(groups + whole, mask=inside).to(tl.float32)
    up = tl.load(groups + whole + WIDTH, mask=inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if gradients is None:
        tl.store(halves + half, gate * sigmoid * up, mask=inside)
    else:
        upstream = tl.load(halves + half, mask=inside).to(tl.float32) * sigmoid
        tl.store(gradients + whole, upstream * up * (1 + gate * (1 - sigmoid)), mask=inside)
        tl.store(gradients + whole + WIDTH, upstream * gate, mask=inside)


def swiglu(groups: Tensor, halves: Tensor, gradients: Tensor | None) -> None:
    """Fill `halves` with the result; or, given its gradient there, fill `gradients`."""
    width = halves.shape[-1]
    rows, lanes = halves.numel() // width, 1024 if width % 1024 == 0 else 256
    programs = triton.cdiv(rows, 1024 // lanes) * triton.cdiv(width, lanes)
    _swiglu_kernel[(programs,)](
        groups.contiguous(), halves.contiguous(), gradients, rows, width, 1024 // lanes, lanes
    )
