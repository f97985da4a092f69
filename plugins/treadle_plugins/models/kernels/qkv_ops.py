"""The projection to Q, K and V in GPT and BERT: in plain PyTorch, and with a kernel for backward.

Attention gives the three gradients apart, and the projection's matmuls need them as one. The
kernel joins them and sums the bias's gradient in one pass over memory.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle.nn import Fusion, accumulate_product
from treadle_plugins.models.kernels.totals import weight_and_total


def project(x: Tensor, layer: nn.Linear, head_width: int) -> tuple[Tensor, ...]:
    """Q, K and V as (sequences, tokens, heads, head width). `layer` yields them head by head."""
    fusable = torch.compiler.is_compiling() and Fusion.of(layer) is not None
    if fusable and x.requires_grad and layer.weight.requires_grad and layer.bias is not None:
        return fused_project(x, layer, head_width)
    return _split(layer(x), head_width)


def fused_project(x: Tensor, layer: nn.Linear, head_width: int) -> tuple[Tensor, ...]:
    weight, total = weight_and_total(layer)
    return _Project.apply(x, weight, layer.bias, total, head_width)  # type: ignore[no-any-return, no-untyped-call]


def _split(projected: Tensor, head_width: int) -> tuple[Tensor, ...]:
    q, k, v = projected.unflatten(-1, (-1, 3 * head_width)).chunk(3, dim=-1)
    return q, k, v


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, total: Tensor | None, head_width: int
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight, total)
        return _split(functional.linear(x, weight, bias), head_width)

    @staticmethod
    def backward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, total = ctx.saved_tensors
        x_grad, weight_grad, bias_grad = _backward(q, k, v, x, weight, total)
        return x_grad, weight_grad if total is None else None, bias_grad, None, None


# Its write to `total` can't be declared, as strategies/accumulating.py explains.
@torch.library.custom_op("treadle::qkv_backward", mutates_args=())
def _backward(
    q: Tensor, k: Tensor, v: Tensor, x: Tensor, weight: Tensor, total: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, the weight and the bias. The weight's goes to `total`, if given."""
    from treadle_plugins.models.kernels import qkv_kernels  # Needs Triton.

    joined, bias_grad = qkv_kernels.join(q, k, v)
    if total is None:
        weight_grad = joined.T @ x.flatten(0, -2)
    else:
        weight_grad = weight.new_empty(0)
        accumulate_product(total.data, joined.T, x.flatten(0, -2))
    return (joined @ weight).view(x.shape), weight_grad, bias_grad


@_backward.register_fake
def _(
    _q: Tensor, _k: Tensor, _v: Tensor, x: Tensor, weight: Tensor, total: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    weight_grad = weight.new_empty(weight.shape if total is None else 0)
    return x.new_empty(x.shape), weight_grad, weight.new_empty(len(weight))
