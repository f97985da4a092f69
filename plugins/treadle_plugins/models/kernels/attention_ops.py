"""Attention for heads of width 64, from the fused projection's output, with kernels of our own.

For one head, with the mask m and the dropout rate r:

    forward    p = softmax(q k.T / sqrt(width)),   d = m p / (1 - r),   o = d v
    backward   dv = d.T do,   ds = d (do v.T) - p mean,   where mean = sum(do o) in each row
               dq = ds k / sqrt(width),   dk = ds.T q / sqrt(width)

Each query and each key draws an odd 32-bit factor, and m[i, j] is whether their product, wrapped
to 32 bits, reaches a threshold. Any two such products are independent, and one costs a single
instruction, while dropout makes cuDNN take half as long again. The gradients go straight to the
projection's layout, and are turned back if Q and K were rotated.

The twin is `Attention`, which draws other masks at the same rate.
"""

from typing import Any

import torch
from torch import Tensor, nn

from treadle.nn import Attention, AttentionMask, Fusion
from treadle_plugins.models.kernels import qkv_ops
from treadle_plugins.models.kernels.llama_ops import new_groups, split_and_rotate, split_heads

TILE, HEAD_WIDTH = 64, 64
MOST_TOKENS, FEWEST_KEYS = 2048, 2**16
"""Without dropout, cuDNN keeps longer sequences, and batches too small to fill the card."""


def project_and_attend(
    x: Tensor, layer: nn.Linear, attention: Attention, mask: AttentionMask, head_width: int
) -> Tensor:
    """For GPT and BERT, whose `layer` yields Q, K and V head by head."""
    if suits(attention, mask, (*x.shape[:2], x.shape[2] // head_width, head_width)):
        return attend(attention, layer(x).unflatten(-1, (-1, 3, head_width)))
    return attention(*qkv_ops.project(x, layer, head_width), mask)  # type: ignore[no-any-return]


def suits(attention: Attention, mask: AttentionMask, keys_shape: tuple[int, ...]) -> bool:
    sequences, tokens, heads, width = keys_shape
    granted = torch.compiler.is_compiling() and Fusion.of(attention) is not None
    if not (granted and attention.training and type(attention) is Attention):
        return False
    special = attention.window or attention.cap or attention.cache is not None or mask is not None
    pays = attention.dropout or (
        tokens <= MOST_TOKENS and sequences * tokens * heads >= FEWEST_KEYS
    )
    return bool(pays) and not special and width == HEAD_WIDTH and tokens % TILE == 0


def attend(attention: Attention, groups: Tensor, *angles: Tensor) -> Tensor:
    """`groups` is as `split_heads` takes it. `angles` may be the cosines and sines to rotate by."""
    factors = draw_factors(groups) if attention.dropout else None
    cos, sin = angles or (None, None)
    return _Attend.apply(groups, cos, sin, factors, attention.causal, attention.dropout)  # type: ignore[no-any-return, no-untyped-call]


def draw_factors(groups: Tensor) -> Tensor:
    """For each sequence and query head, the queries' factors and then the keys'."""
    sequences, tokens, count, members, _ = groups.shape
    shape = (sequences, count * (members - 2), 2, tokens)
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=groups.device) | 1


def least_kept(rate: float) -> int:
    return int(rate * 2**32) - 2**31


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, groups: Tensor, cos: Tensor | None, sin: Tensor | None, factors: Tensor | None,
        causal: bool, rate: float,
    ) -> Tensor:  # fmt: skip
        if cos is None or sin is None:
            q, k, v = split_heads(groups)
        else:
            q, k, v = split_and_rotate(groups, cos, sin)
        out, log_sums = _forward(q, k, v, factors, causal, rate)
        ctx.save_for_backward(q, k, v, factors, out, log_sums, cos, sin)
        ctx.causal, ctx.rate = causal, rate
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, factors, out, log_sums, cos, sin = ctx.saved_tensors
        given = (q, k, v, factors, ctx.causal, ctx.rate, [] if cos is None else [cos, sin])
        means, gradient = _for_queries(*given, upstream, out, log_sums)
        _for_keys(*given, upstream, log_sums, means, gradient)
        return gradient, None, None, None, None, None


def _kernels() -> Any:
    from treadle_plugins.models.kernels import attention_kernels  # Needs Triton.

    return attention_kernels


def _new_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    sequences, tokens, heads, _width = q.shape
    return q.new_empty(q.shape), q.new_empty(sequences, heads, tokens, dtype=torch.float32)


@torch.library.custom_op("treadle::attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, factors: Tensor | None, causal: bool, rate: float
) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each row's sum in the softmax."""
    results = _new_results(q)
    _kernels().forward([q, k, v], factors, causal, rate, *results)
    return results


# The backward pass is two operators, so that a rehearsal compiles their kernels side by side.
@torch.library.custom_op("treadle::attention_queries", mutates_args=())
def _for_queries(
    q: Tensor, k: Tensor, v: Tensor, factors: Tensor | None, causal: bool, rate: float,
    angles: list[Tensor], upstream: Tensor, out: Tensor, log_sums: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each row's mean, and the projection's gradient with only Q's part filled."""
    results = torch.empty_like(log_sums), new_groups(q, k)
    given = ([q, k, v], factors, causal, rate, angles)
    _kernels().backward_for_queries(*given, upstream, out, log_sums, *results)
    return results


@torch.library.custom_op("treadle::attention_keys", mutates_args=("gradient",))
def _for_keys(
    q: Tensor, k: Tensor, v: Tensor, factors: Tensor | None, causal: bool, rate: float,
    angles: list[Tensor], upstream: Tensor, log_sums: Tensor, means: Tensor, gradient: Tensor,
) -> None:  # fmt: skip
    given = ([q, k, v], factors, causal, rate, angles)
    _kernels().backward_for_keys(*given, upstream, log_sums, means, gradient)


_forward.register_fake(_new_results)
_for_queries.register_fake(lambda q, k, *rest: (torch.empty_like(rest[-1]), new_groups(q, k)))
