"""GPT's feed-forward layer: in plain PyTorch, and with GELU inside its matmuls.

In a narrow model, passing the inner activations through memory for GELU takes nearly as long as the
matmuls beside it. In a wide one it doesn't, and cuBLAS's matmuls are the faster.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDEST = 1024


def feed_forward(x: Tensor, up: nn.Linear, down: nn.Linear) -> Tensor:
    inner, width = up.weight.shape
    fusable = getattr(up, "fusable", False) and getattr(down, "fusable", False)
    suits = width <= WIDEST and width % 64 == 0 and inner % 256 == 0
    if fusable and suits and torch.compiler.is_compiling():
        return fused_feed_forward(x, up, down)
    return down(functional.gelu(up(x), approximate="tanh"))  # type: ignore[no-any-return]


def fused_feed_forward(x: Tensor, up: nn.Linear, down: nn.Linear) -> Tensor:
    rows: Tensor = _Fused.apply(x.flatten(0, -2), up.weight, up.bias, down.weight, down.bias)  # type: ignore[no-untyped-call]
    return rows.view(x.shape)


@torch.library.custom_op("treadle::gelu_matmul", mutates_args=())
def _gelu_matmul(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """GELU of `x @ weight.T + bias`, and its slope there."""
    from treadle_plugins.models import gpt_kernels  # Needs Triton.

    return gpt_kernels.gelu_matmul(x, weight, bias)


@torch.library.custom_op("treadle::slope_matmul", mutates_args=())
def _slope_matmul(upstream: Tensor, weight: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """`(upstream @ weight) * slopes`, and the sum of its rows."""
    from treadle_plugins.models import gpt_kernels

    return gpt_kernels.slope_matmul(upstream, weight, slopes)


_gelu_matmul.register_fake(lambda x, w, _: tuple(x.new_empty(len(x), len(w)) for _ in range(2)))
_slope_matmul.register_fake(lambda _, __, s: (s.new_empty(s.shape), s.new_empty(s.shape[1])))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor
    ) -> Tensor:
        values, slopes = _gelu_matmul(x, up, up_bias)
        ctx.save_for_backward(x, up, down, values, slopes)
        return functional.linear(values, down, down_bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        x, up, down, values, slopes = ctx.saved_tensors
        inner, bias_gradient = _slope_matmul(upstream, down, slopes)
        return inner @ up, inner.T @ x, bias_gradient, upstream.T @ values, upstream.sum(0)
