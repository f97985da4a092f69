"""The Triton kernels behind attention_ops.py, which has the formulas.

A program holds a tile of one head's queries, or of its keys, and goes through the other side's.
Nothing is summed over programs, so the results are the same each time. Scores are in bits.
The causal mask's tile has a loop of its own, as a branch inside one loop would be paid for in all.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from treadle_plugins.models.kernels import attention_ops

TILE, WIDTH = tl.constexpr(attention_ops.TILE), tl.constexpr(attention_ops.HEAD_WIDTH)
SCALE = tl.constexpr(attention_ops.HEAD_WIDTH**-0.5)
TO_BITS = tl.constexpr(1.4426950408889634 * attention_ops.HEAD_WIDTH**-0.5)
_KEEP = tl.constexpr("{.reg .pred keep; setp.ge.s32 keep, $2, $3; selp.f32 $0, $1, 0.0, keep;}")


@triton.jit  # type: ignore[untyped-decorator]
def _kept(values, draws, LEAST: tl.constexpr):  # type: ignore[no-untyped-def]
    """`where(draws >= LEAST, values, 0)`, on which the compiler can spend twice the work."""
    least = tl.full(draws.shape, LEAST, tl.int32)
    return tl.inline_asm_elementwise(_KEEP, "=f,f,r,r", [values, draws, least], tl.float32, True, 1)


@triton.jit
def _unrotated(x, cosines, sines, top):  # type: ignore[no-untyped-def]
    """The gradient from before the rotation, if there was one, for the tokens from `top` on."""
    if cosines is not None:
        row = top.to(tl.int64) + tl.arange(0, TILE)[:, None]
        place = row * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
        cos, sin = tl.load(cosines + place), tl.load(sines + place)
        a, b = x.reshape(TILE, 2, WIDTH // 2).permute(0, 2, 1).split()
        x = tl.join(a * cos + b * sin, b * cos - a * sin).permute(0, 2, 1).reshape(TILE, WIDTH)
    return x


@triton.jit  # type: ignore[untyped-decorator]
def _attention_kernel(  # type: ignore[no-untyped-def]
    qs, ks, vs, outs, log_sums, factors,
    TOKENS: tl.constexpr, QUERIES: tl.constexpr, STRIDES: tl.constexpr,
    CAUSAL: tl.constexpr, LEAST: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    """It rescales a row's sums whenever it meets a larger score."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE  # The longest go first.
    head, top, lane = tl.program_id(1), tl.program_id(2) * TOKENS, tl.arange(0, TILE)
    start = (tl.program_id(2) * tl.num_programs(1) + head) * TOKENS
    q = qs.load([top + first, head * STRIDES[0]])
    if LEAST is not None:
        own = tl.load(factors + 2 * start + first + lane)[:, None]
    largest, total = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    out = tl.zeros((TILE, WIDTH), tl.float32)
    plain = first if CAUSAL else TOKENS
    for diagonal in tl.static_range(2 if CAUSAL else 1):
        for at in range(plain * diagonal, plain + TILE * diagonal, TILE):
            k = ks.load([top + at, head // QUERIES * STRIDES[1]])
            v = vs.load([top + at, head // QUERIES * STRIDES[2]])
            s = tl.dot(q, k.T)
            if diagonal:
                s = tl.where(lane[:, None] >= lane[None, :], s, -1e30)
            new_largest = tl.maximum(largest, tl.max(s, 1) * TO_BITS)
            p, fading = tl.exp2(s * TO_BITS - new_largest[:, None]), tl.exp2(largest - new_largest)
            largest, total = new_largest, total * fading + tl.sum(p, 1)
            if LEAST is not None:
                theirs = tl.load(factors + 2 * start + TOKENS + at + lane)[None, :]
                p = _kept(p, own * theirs, LEAST)
            out = tl.dot(p.to(v.dtype), v, out * fading[:, None])
    tl.store(log_sums + start + first + lane, largest + tl.log2(total))
    outs.store([top + first, head * WIDTH], (out * (1 / (total * KEPT))[:, None]).to(q.dtype))


@triton.jit  # type: ignore[untyped-decorator]
def _attention_queries_kernel(  # type: ignore[no-untyped-def]
    qs, ks, vs, outs, upstream, gradients, log_sums, means, factors, cosines, sines,
    TOKENS: tl.constexpr, QUERIES: tl.constexpr, STRIDES: tl.constexpr,
    CAUSAL: tl.constexpr, LEAST: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    """It also leaves `means` for the keys' kernel. Both divide by KEPT only at the end."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE
    head, top, lane = tl.program_id(1), tl.program_id(2) * TOKENS, tl.arange(0, TILE)
    start = (tl.program_id(2) * tl.num_programs(1) + head) * TOKENS
    q = qs.load([top + first, head * STRIDES[0]])
    above, out = upstream.load([top + first, head * WIDTH]), outs.load([top + first, head * WIDTH])
    mean = tl.sum(out.to(tl.float32) * above.to(tl.float32), 1) * KEPT
    tl.store(means + start + first + lane, mean)
    log_sum = tl.load(log_sums + start + first + lane)
    if LEAST is not None:
        own = tl.load(factors + 2 * start + first + lane)[:, None]
    q_grad = tl.zeros((TILE, WIDTH), tl.float32)
    plain = first if CAUSAL else TOKENS
    for diagonal in tl.static_range(2 if CAUSAL else 1):
        for at in range(plain * diagonal, plain + TILE * diagonal, TILE):
            k = ks.load([top + at, head // QUERIES * STRIDES[1]])
            v = vs.load([top + at, head // QUERIES * STRIDES[2]])
            s = tl.dot(q, k.T)
            if diagonal:
                s = tl.where(lane[:, None] >= lane[None, :], s, -1e30)
            p, p_grad = tl.exp2(s * TO_BITS - log_sum[:, None]), tl.dot(above, v.T)
            if LEAST is not None:
                theirs = tl.load(factors + 2 * start + TOKENS + at + lane)[None, :]
                p_grad = _kept(p_grad, own * theirs, LEAST)
            q_grad = tl.dot((p * (p_grad - mean[:, None])).to(k.dtype), k, q_grad)
    q_grad = _unrotated(q_grad * (SCALE / KEPT), cosines, sines, top + first)
    gradients.store([top + first, (head + head // QUERIES * 2) * WIDTH], q_grad.to(q.dtype))


@triton.jit  # type: ignore[untyped-decorator]
def _attention_keys_kernel(  # type: ignore[no-untyped-def]
    qs, ks, vs, upstream, gradients, log_sums, means, factor_tiles, factors, cosines, sines,
    TOKENS: tl.constexpr, QUERIES: tl.constexpr, STRIDES: tl.constexpr,
    CAUSAL: tl.constexpr, LEAST: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    """Its scores are transposed: a row for each key."""
    first, group = tl.program_id(0) * TILE, tl.program_id(1)
    top, lane = tl.program_id(2) * TOKENS, tl.arange(0, TILE)
    k = ks.load([top + first, group * STRIDES[1]])
    v = vs.load([top + first, group * STRIDES[2]])
    k_grad, v_grad = tl.zeros((TILE, WIDTH), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
    plain = first + TILE if CAUSAL else 0
    for member in range(QUERIES):
        head = group * QUERIES + member
        line = tl.program_id(2) * tl.num_programs(1) * QUERIES + head
        if LEAST is not None:
            own = tl.load(factors + (2 * line + 1) * TOKENS + first + lane)[:, None]
        for diagonal in tl.static_range(2 if CAUSAL else 1):
            for at in range(first if diagonal else plain, plain if diagonal else TOKENS, TILE):
                q = qs.load([top + at, head * STRIDES[0]])
                above = upstream.load([top + at, head * WIDTH])
                log_sum, mean = log_sums.load([line, at]), means.load([line, at])
                if LEAST is not None:
                    theirs = factor_tiles.load([2 * line, at])
                s = tl.dot(k, q.T)
                if diagonal:
                    s = tl.where(lane[:, None] <= lane[None, :], s, -1e30)
                p = tl.exp2(s * TO_BITS - log_sum)
                kept = p if LEAST is None else _kept(p, own * theirs, LEAST)
                p_grad = tl.dot(v, above.T)
                v_grad = tl.dot(kept.to(v.dtype), above, v_grad)
                k_grad = tl.dot((kept * p_grad - p * mean).to(k.dtype), q, k_grad)
    k_grad = _unrotated(k_grad * (SCALE / KEPT), cosines, sines, top + first)
    column = (group * (QUERIES + 2) + QUERIES) * WIDTH
    gradients.store([top + first, column], k_grad.to(k.dtype))
    gradients.store([top + first, column + WIDTH], (v_grad * (1 / KEPT)).to(v.dtype))


def forward(
    heads: list[Tensor], factors: Tensor | None, causal: bool, rate: float,
    out: Tensor, log_sums: Tensor,
) -> None:  # fmt: skip
    """Fill `out` and `log_sums`, given Q, K and V."""
    heads = [_in_rows(each) for each in heads]
    _attention_kernel[_grid(heads[0])](
        *map(_tiles, (*heads, out)), log_sums, factors, **_settings(heads, causal, rate),
        num_stages=2,
    )  # fmt: skip


def backward_for_queries(
    heads: list[Tensor], factors: Tensor | None, causal: bool, rate: float, angles: list[Tensor],
    upstream: Tensor, out: Tensor, log_sums: Tensor, means: Tensor, gradients: Tensor,
) -> None:  # fmt: skip
    """Fill `means`, and Q's part of `gradients`. `angles` has cosines and sines, or nothing."""
    heads = [_in_rows(each) for each in heads]
    tiles = map(_tiles, (*heads, out, upstream.contiguous(), gradients.flatten(2, 3)))
    # With that few registers, four programs share a multiprocessor and hide each other's waits.
    _attention_queries_kernel[_grid(heads[0])](
        *tiles, log_sums, means, factors, *_tables(angles), **_settings(heads, causal, rate),
        num_stages=2, maxnreg=128,
    )  # fmt: skip


def backward_for_keys(
    heads: list[Tensor], factors: Tensor | None, causal: bool, rate: float, angles: list[Tensor],
    upstream: Tensor, log_sums: Tensor, means: Tensor, gradients: Tensor,
) -> None:  # fmt: skip
    """Fill K's and V's parts of `gradients`."""
    heads = [_in_rows(each) for each in heads]
    tiles = map(_tiles, (*heads, upstream.contiguous(), gradients.flatten(2, 3)))
    lines = (x if x is None else _lines(x) for x in (log_sums, means, factors))
    _attention_keys_kernel[_grid(heads[1])](
        *tiles, *lines, factors, *_tables(angles), **_settings(heads, causal, rate), num_stages=3
    )


def _tables(angles: list[Tensor]) -> list[Tensor] | list[None]:
    return [each.contiguous() for each in angles] or [None, None]


def _in_rows(x: Tensor) -> Tensor:
    """The copy engine can read a slice of the projection's output as it is."""
    evenly_spaced = x.stride(3) == 1 and x.stride(0) == x.shape[1] * x.stride(1)
    return x if evenly_spaced else x.contiguous()


def _tiles(x: Tensor) -> TensorDescriptor:
    """`x` with a row for each token, in which a head begins at its index times its stride."""
    sequences, tokens, heads, width = x.shape
    shape = [sequences * tokens, (heads - 1) * x.stride(2) + width]
    return TensorDescriptor(x, shape, [x.stride(1), 1], [int(TILE), width])


def _lines(x: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x.flatten(0, -2), [1, int(TILE)])


def _grid(x: Tensor) -> tuple[int, int, int]:
    return x.shape[1] // int(TILE), x.shape[2], len(x)


def _settings(heads: list[Tensor], causal: bool, rate: float) -> dict[str, Any]:
    q, k, _ = heads
    return {
        "TOKENS": q.shape[1],
        "QUERIES": q.shape[2] // k.shape[2],
        "STRIDES": tuple(each.stride(2) for each in heads),
        "CAUSAL": causal,
        "LEAST": attention_ops.least_kept(rate) if rate else None,
        "KEPT": 1 - rate,
    }
