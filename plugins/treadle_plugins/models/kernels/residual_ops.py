"""Adding a layer's output to the residual stream, with the dropout before and the LayerNorm after.

Each function is plain PyTorch, except in compiled GPU code, where it is one kernel each way.
norm_kernels.py has the formulas. The kernels draw other masks than `nn.Dropout`, at the same rate.
"""

from typing import Any

import torch
from torch import Tensor, nn

from treadle_plugins.models.kernels.norm_ops import branch, is_unhooked


def add(x: Tensor, y: Tensor, dropout: nn.Dropout) -> Tensor:
    """`x + dropout(y)`."""
    if _rate(dropout) and _fusable(x, y, dropout):
        return fused_add(x, y, _rate(dropout))
    return x + dropout(y)  # type: ignore[no-any-return]


def add_and_branch(
    x: Tensor, y: Tensor, dropout: nn.Dropout, norm: nn.LayerNorm
) -> tuple[Tensor, Tensor]:
    """`x + dropout(y)`, to go on with, and its norm."""
    if _rate(dropout) and _fusable(x, y, dropout) and _is_plain(norm):
        return fused_add_and_branch(x, y, _rate(dropout), norm)
    return branch(x + dropout(y), norm)


def add_and_norm(x: Tensor, y: Tensor, dropout: nn.Dropout, norm: nn.LayerNorm) -> Tensor:
    """`norm(x + dropout(y))`."""
    if _fusable(x, y, dropout) and _is_plain(norm):
        return fused_add_and_norm(x, y, _rate(dropout), norm)
    return norm(x + dropout(y))  # type: ignore[no-any-return]


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


def _fusable(x: Tensor, y: Tensor, dropout: nn.Dropout) -> bool:
    alike = x.shape == y.shape and x.dtype == y.dtype
    return x.is_cuda and torch.compiler.is_compiling() and alike and is_unhooked(dropout)


def _is_plain(norm: nn.LayerNorm) -> bool:
    return type(norm) is nn.LayerNorm and norm.bias is not None and is_unhooked(norm)


def fused_add(x: Tensor, y: Tensor, rate: float) -> Tensor:
    return _Add.apply(x, y, _seed(y, rate), rate)  # type: ignore[no-any-return, no-untyped-call]


def fused_add_and_branch(
    x: Tensor, y: Tensor, rate: float, norm: nn.LayerNorm
) -> tuple[Tensor, Tensor]:
    return _AddNorm.apply(x, y, norm.weight, norm.bias, _seed(y, rate), rate, norm.eps, True)  # type: ignore[no-any-return, no-untyped-call]


def fused_add_and_norm(x: Tensor, y: Tensor, rate: float, norm: nn.LayerNorm) -> Tensor:
    return _AddNorm.apply(x, y, norm.weight, norm.bias, _seed(y, rate), rate, norm.eps, False)  # type: ignore[no-any-return, no-untyped-call]


def _seed(y: Tensor, rate: float) -> Tensor | None:
    """From torch's generator, so that a resumed or recomputed step draws the same mask."""
    return torch.randint(2**62, (1,), device=y.device) if rate else None


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, seed: Tensor, rate: float) -> Tensor:
        ctx.save_for_backward(seed)
        ctx.rate = rate
        return _add(x, y, seed, rate)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream, _add(None, upstream, *ctx.saved_tensors, ctx.rate), None, None


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor, seed: Tensor | None,
        rate: float, eps: float, with_sum: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        sums, normed = _add_norm(x, y, weight, bias, seed, rate, eps)
        ctx.save_for_backward(sums, weight, seed)
        ctx.rate, ctx.eps, ctx.with_sum = rate, eps, with_sum
        return (sums, normed) if with_sum else normed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        sums, weight, seed = ctx.saved_tensors
        bypass = gradients[0] if ctx.with_sum else None
        x_grad, y_grad, rows = _add_norm_backward(
            sums, weight, gradients[-1], bypass, seed, ctx.rate, ctx.eps
        )
        return x_grad, x_grad if seed is None else y_grad, rows[0], rows[1], None, None, None, None


def _kernels() -> Any:
    from treadle_plugins.models.kernels import norm_kernels  # Needs Triton.

    return norm_kernels


@torch.library.custom_op("treadle::add", mutates_args=())
def _add(x: Tensor | None, y: Tensor, seed: Tensor, rate: float) -> Tensor:
    sums = y.new_empty(y.shape)
    _kernels().add(x, y, seed, rate, sums)
    return sums


@torch.library.custom_op("treadle::add_norm", mutates_args=())
def _add_norm(
    x: Tensor, y: Tensor, weight: Tensor, bias: Tensor, seed: Tensor | None, rate: float, eps: float
) -> tuple[Tensor, Tensor]:
    sums, normed = y.new_empty(y.shape), y.new_empty(y.shape)
    _kernels().add(x, y, seed, rate, sums, normed, weight, bias, eps)
    return sums, normed


@torch.library.custom_op("treadle::add_norm_backward", mutates_args=())
def _add_norm_backward(
    sums: Tensor, weight: Tensor, upstream: Tensor, bypass: Tensor | None, seed: Tensor | None,
    rate: float, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of x, of y (empty without dropout), and of the weight and bias in two rows."""
    y_grad = sums.new_empty(sums.shape if rate else 0)
    x_grad, rows = _kernels().backward(
        sums, weight, upstream, bypass, eps, True, seed, rate, y_grad
    )
    return x_grad, y_grad, rows


@_add_norm_backward.register_fake
def _(
    sums: Tensor, weight: Tensor, _upstream: Tensor, _bypass: object, _seed: object,
    rate: float, _eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    y_grad = sums.new_empty(sums.shape if rate else 0)
    return sums.new_empty(sums.shape), y_grad, weight.new_empty(2, len(weight))


_add.register_fake(lambda _x, y, *_: y.new_empty(y.shape))
_add_norm.register_fake(lambda _x, y, *_: (y.new_empty(y.shape), y.new_empty(y.shape)))
