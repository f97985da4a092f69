"""Layers that add their weight's gradient straight to the step's running sum.

Plain autograd would make a bf16 gradient for each micro-batch and then add it, which costs a pass
over memory and a rounding. Here the matmul accumulates, in fp32, and an embedding touches only the
rows that it used. `nn.Linear` and `nn.Embedding` are the twins that tests compare these with.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle.nn import Fusion, Root, accumulate_product
from treadle_plugins.strategies import fp8
from treadle_plugins.strategies.slots import Slot


def connect(root: Root, slot: Slot, total: Tensor, working_type: torch.dtype) -> None:
    """Have those of a parameter's layers that can, add its gradient to `total`."""
    for module, attribute in slot.holders:
        if module is root.network.head_layer and attribute == "weight":
            root.head_gradient = total.data
        elif attribute == "weight" and working_type != torch.float32:
            adopt(module, total)


def adopt(module: nn.Module, total: Tensor) -> None:
    """Have `module` add to `total`, if it is a layer that can."""
    if (fusion := Fusion.of(module)) is not None:
        fusion.total = total
    if type(module) is nn.Linear:
        module.__class__ = _Linear
    elif type(module) is nn.Embedding:
        if module.padding_idx is not None or module.max_norm or module.scale_grad_by_freq:
            return
        module.__class__ = _Embedding
    elif type(module) is not fp8.Linear:
        return
    module.total = total


class _Linear(nn.Linear):
    total: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if not input.requires_grad:
            return functional.linear(input, self.weight, self.bias)
        return _LinearFunction.apply(input, self.weight.detach(), self.bias, self.total)  # type: ignore[no-any-return, no-untyped-call]


class _Embedding(nn.Embedding):
    total: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return _EmbeddingFunction.apply(input, self.weight, self.total)  # type: ignore[no-any-return, no-untyped-call]


# The write to `total` is not declared: the compiler can't yet mutate inputs in a backward graph.
# That is safe because nothing in the graph reads `total`, and the input's gradient, which is always
# needed, keeps the call alive.
@torch.library.custom_op("treadle::linear_backward", mutates_args=())
def _linear_backward(gradient: Tensor, x: Tensor, weight: Tensor, total: Tensor) -> Tensor:
    accumulate_product(total.data, gradient.T, x)
    return gradient @ weight


@_linear_backward.register_fake
def _(gradient: Tensor, x: Tensor, weight: Tensor, total: Tensor) -> Tensor:
    return x.new_empty(x.shape)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, total)
        ctx.has_bias = bias is not None
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        x, weight, total = ctx.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        x_gradient = _linear_backward(rows, x.reshape(-1, x.shape[-1]), weight, total)
        return x_gradient.view(x.shape), None, rows.sum(0) if ctx.has_bias else None, None


class _EmbeddingFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        ctx.tokens, ctx.total = tokens, total
        return functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        tokens, rows = ctx.tokens.flatten(), gradient.flatten(0, -2).float()
        if ctx.total.dtype != torch.float32:
            rows = _summed_by_token(tokens, rows).to(ctx.total.dtype)
        ctx.total.data.index_add_(0, tokens, rows)
        return None, None, None


def _summed_by_token(tokens: Tensor, rows: Tensor) -> Tensor:
    """One row of each token has the sum of all, and the others 0. Adding them then rounds once."""
    in_order, order = tokens.sort(stable=True)
    return torch.zeros_like(rows).index_add_(0, order[torch.searchsorted(in_order, tokens)], rows)
