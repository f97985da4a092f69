"""The feed-forward layers: in plain PyTorch, and with GELU or SwiGLU inside their matmuls.

That spares the inner activations, the widest in a block, a trip through memory each way. The
strategy grants a `Fusion` to the layers that allow it. Where that has a `total`, the weight's
gradient is added there, as strategies/accumulating.py explains.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle.nn import FusesSwiGLU, Fusion, accumulate_product
from treadle_plugins.models.kernels.llama_ops import swiglu
from treadle_plugins.models.kernels.totals import weight_and_total


def feed_forward(
    x: Tensor, up: nn.Linear, down: nn.Linear, gates: int = 0, exact: bool = False
) -> Tensor:
    """With GELU, in its `exact` form or its tanh one; or, given `gates`, with SwiGLU.

    For SwiGLU, `up` yields by turns that many gates and what they gate.
    """
    if gates and isinstance(up, FusesSwiGLU) and up.fuses_with(down):
        return up.gated_feed_forward(x, down, gates)
    if torch.compiler.is_compiling() and _fusable(x, up, down, gates):
        return fused_feed_forward(x, up, down, gates, exact)
    if gates:
        return down(swiglu(up(x).unflatten(-1, (-1, 2 * gates))).flatten(-2))  # type: ignore[no-any-return]
    return down(functional.gelu(up(x), approximate="none" if exact else "tanh"))  # type: ignore[no-any-return]


def _fusable(x: Tensor, up: nn.Linear, down: nn.Linear, gates: int) -> bool:
    for layer in (up, down):
        if Fusion.of(layer) is None:
            return False
        if not layer.weight.requires_grad or (layer.bias is None) != bool(gates):
            return False
    width, inner = down.weight.shape
    whole_tiles = width % 64 == 0 and inner % 256 == 0 and gates % 128 == 0
    return whole_tiles and (x.requires_grad or not torch.is_grad_enabled())


def fused_feed_forward(
    x: Tensor, up: nn.Linear, down: nn.Linear, gates: int = 0, exact: bool = False
) -> Tensor:
    weights, totals = zip(weight_and_total(up), weight_and_total(down), strict=True)
    rows = x.flatten(0, -2)
    result: Tensor = _Fused.apply(rows, *weights, up.bias, down.bias, *totals, gates, exact)  # type: ignore[no-untyped-call]
    return result.view(x.shape)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, down: Tensor, up_bias: Tensor | None,
        down_bias: Tensor | None, up_total: Tensor | None, down_total: Tensor | None,
        gates: int, exact: bool,
    ) -> Tensor:  # fmt: skip
        values, kept = _activate(x, up, up_bias, gates, exact)
        ctx.save_for_backward(x, up, down, values, kept, up_total, down_total)
        ctx.gates = gates
        return functional.linear(values, down, down_bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, up, down, values, kept, up_total, down_total = ctx.saved_tensors
        inner, up_bias = _inner_gradient(upstream, down, kept, ctx.gates)
        return (
            _input_gradient(inner, up, x, up_total, upstream, values, down_total),
            inner.T @ x if up_total is None else None,
            upstream.T @ values if down_total is None else None,
            *((None, None) if ctx.gates else (up_bias, upstream.sum(0))),
            None, None, None, None,
        )  # fmt: skip


def _kernels() -> Any:
    from treadle_plugins.models.kernels import feed_forward_kernels  # Needs Triton.

    return feed_forward_kernels


def _new_activations(
    x: Tensor, up: Tensor, _bias: object, gates: int, _exact: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), len(up) // (2 if gates else 1)), x.new_empty(len(x), len(up))


def _new_gradients(
    _upstream: Tensor, _down: Tensor, kept: Tensor, _gates: int
) -> tuple[Tensor, Tensor]:
    return kept.new_empty(kept.shape), kept.new_empty(kept.shape[1])


@torch.library.custom_op("treadle::activate", mutates_args=())
def _activate(
    x: Tensor, up: Tensor, bias: Tensor | None, gates: int, exact: bool
) -> tuple[Tensor, Tensor]:
    """The activations, and what backward needs: GELU's slopes, or SwiGLU's inputs."""
    values, kept = _new_activations(x, up, bias, gates, exact)
    if gates:
        _kernels().swiglu_matmul(x, up, gates, values, kept)
    else:
        _kernels().gelu_matmul(x, up, bias, values, kept, exact)
    return values, kept


@torch.library.custom_op("treadle::inner_gradient", mutates_args=())
def _inner_gradient(
    upstream: Tensor, down: Tensor, kept: Tensor, gates: int
) -> tuple[Tensor, Tensor]:
    """The gradient of `up`'s output and, with GELU, that of its bias."""
    inner, unused = _new_gradients(upstream, down, kept, gates)
    if gates:
        _kernels().unswiglu_matmul(upstream, down, gates, kept, inner)
        return inner, unused
    return inner, _kernels().slope_matmul(upstream, down, kept, inner)


@torch.library.custom_op("treadle::input_gradient", mutates_args=())
def _input_gradient(
    inner: Tensor, up: Tensor, x: Tensor, up_total: Tensor | None,
    upstream: Tensor, values: Tensor, down_total: Tensor | None,
) -> Tensor:  # fmt: skip
    """It also adds to the totals."""
    if down_total is not None:
        accumulate_product(down_total.data, upstream.T, values)
    if up_total is not None:
        accumulate_product(up_total.data, inner.T, x)
    return inner @ up


_activate.register_fake(_new_activations)
_inner_gradient.register_fake(_new_gradients)
_input_gradient.register_fake(lambda _inner, _up, x, *_: x.new_empty(x.shape))
