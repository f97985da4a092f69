"""Rotary positions and SwiGLU: in plain PyTorch, and in compiled GPU code as Triton kernels.

The compiler's own kernels for their backward passes, which write into a fused projection's
gradient, reach only a fraction of the memory bandwidth.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def split_heads(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V from (sequences, tokens, KV heads, its queries + 2, head width)."""
    q, k, v = groups.split([groups.shape[3] - 2, 1, 1], dim=3)
    return q.flatten(2, 3), k.squeeze(3), v.squeeze(3)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the pairs (i, i + half) of each head. `cos` and `sin` are (sequences, tokens, half)."""
    (a, b), cos, sin = x.float().chunk(2, dim=-1), cos[:, :, None], sin[:, :, None]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1).to(x.dtype)


def split_and_rotate(groups: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if groups.is_cuda and torch.compiler.is_compiling():
        return fused_split_and_rotate(groups, cos, sin)  # type: ignore[no-any-return]
    q, k, v = split_heads(groups)
    return rotate(q, cos, sin), rotate(k, cos, sin), v


def swiglu(groups: Tensor) -> Tensor:
    """The last dimension holds a gate, and then what it gates."""
    if groups.is_cuda and torch.compiler.is_compiling():
        return fused_swiglu(groups)  # type: ignore[no-any-return]
    gate, up = groups.chunk(2, dim=-1)
    return functional.silu(gate) * up


def _new_heads(groups: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sequences, tokens, count, members, width = groups.shape
    q, k, v = (groups.new_empty(sequences, tokens, count * n, width) for n in (members - 2, 1, 1))
    return q, k, v


def new_groups(q: Tensor, k: Tensor, *_: Tensor) -> Tensor:
    return k.new_empty(*k.shape[:3], q.shape[2] // k.shape[2] + 2, k.shape[3])


def _new_half(groups: Tensor) -> Tensor:
    return groups.new_empty(*groups.shape[:-1], groups.shape[-1] // 2)


def _new_whole(groups: Tensor, *_: Tensor) -> Tensor:
    return groups.new_empty(groups.shape)


def _kernels() -> Any:
    from treadle_plugins.models.kernels import llama_kernels  # Needs Triton.

    return llama_kernels


@torch.library.custom_op("treadle::split_and_rotate", mutates_args=())
def fused_split_and_rotate(
    groups: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    _kernels().rotary(groups, *(heads := _new_heads(groups)), cos, sin, backward=False)
    return heads


@torch.library.custom_op("treadle::split_and_rotate_backward", mutates_args=())
def _unrotate_and_join(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _kernels().rotary(groups := new_groups(q, k), q, k, v, cos, sin, backward=True)
    return groups


@torch.library.custom_op("treadle::swiglu", mutates_args=())
def fused_swiglu(groups: Tensor) -> Tensor:
    _kernels().swiglu(groups, result := _new_half(groups), None)
    return result


@torch.library.custom_op("treadle::swiglu_backward", mutates_args=())
def _swiglu_backward(groups: Tensor, gradient: Tensor) -> Tensor:
    _kernels().swiglu(groups, gradient, result := _new_whole(groups))
    return result


fused_split_and_rotate.register_fake(_new_heads)
_unrotate_and_join.register_fake(new_groups)
fused_swiglu.register_fake(_new_half)
_swiglu_backward.register_fake(_new_whole)
fused_split_and_rotate.register_autograd(
    lambda ctx, *gradients: (_unrotate_and_join(*gradients, *ctx.saved_tensors), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:]),
)
fused_swiglu.register_autograd(
    lambda ctx, gradient: _swiglu_backward(*ctx.saved_tensors, gradient),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
