"""A norm that branches off the residual stream: in plain PyTorch, and with a kernel for backward.

The kernel adds the stream's own gradient and sums the weight's in one pass over memory.
norm_kernels.py has its formula.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)


def is_unhooked(module: nn.Module) -> bool:
    """Whether a kernel can do the module's work without skipping a hook."""
    return not module._forward_hooks and not module._forward_pre_hooks


def branch(x: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """`x`, to go on with, and `norm(x)`."""
    known = type(norm) is RMSNorm or (type(norm) is nn.LayerNorm and norm.bias is not None)
    if x.is_cuda and torch.compiler.is_compiling() and known and is_unhooked(norm):
        return fused_branch(x, norm)
    return x, norm(x)


def fused_branch(x: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    bias = norm.bias if isinstance(norm, nn.LayerNorm) else None
    return _Branch.apply(x, norm.weight, bias, norm.eps)  # type: ignore[no-any-return, no-untyped-call]


@torch.library.custom_op("treadle::norm_backward", mutates_args=())
def _backward(
    x: Tensor, weight: Tensor, upstream: Tensor, bypass: Tensor, eps: float, centred: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and a row each for those of the weight and, if `centred`, the bias."""
    from treadle_plugins.models.kernels import norm_kernels  # Needs Triton.

    return norm_kernels.backward(x, weight, upstream, bypass, eps, centred)


_backward.register_fake(
    lambda x, w, *rest: (x.new_empty(x.shape), w.new_empty(1 + rest[-1], len(w)))
)


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.centred = eps, bias is not None
        if bias is None:
            return x.view_as(x), functional.rms_norm(x, weight.shape, weight, eps)
        return x.view_as(x), functional.layer_norm(x, weight.shape, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, bypass: Tensor, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient, sums = _backward(*ctx.saved_tensors, upstream, bypass, ctx.eps, ctx.centred)
        return gradient, sums[0], sums[1] if ctx.centred else None, None
