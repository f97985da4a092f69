"""A SwiGLU feed-forward layer in FP8, whose activations go straight to FP8 and never to bf16.

    forward    g, u = x up.T,   v = silu(g) u,   y = v down.T
    backward   dv = dy down,    dg = dv u silu'(g),   du = dv silu(g)

A cast needs its tensor's peak first, which would take a pass over memory of its own. So:

- Forward, each row of v is scaled by its own peak, which is undone on the row of y.
- Backward, v is worked out again, now that its peak is known, for the gradient of `down`.
- dg and du are scaled by a bound, max|dv| max(1.1 |u|, |silu(g)|), as |silu'| is below 1.1. That
  gives up a few of the 30 powers of two that e5m2 spans.

Its twin is `down(swiglu(up(x)))` with torchao's layers.
"""

from typing import Any

import torch
from torch import Tensor

from treadle_plugins.strategies import fp8_ops
from treadle_plugins.strategies.fp8_ops import (
    GRADIENTS,
    VALUES,
    Matrix,
    kernels,
    multiply,
    scale_of,
)

WIDEST = 32_768
"""The longest row of v that one program of the kernel holds."""


def feed_forward(x: Tensor, up: Matrix, down: Matrix, gates: int) -> Tensor:
    rows: Tensor = _Fused.apply(x.flatten(0, -2), *up, *down, gates, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return rows.view(*x.shape[:-1], -1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, up_peak: Tensor, up_total: Tensor | None,
        down: Tensor, down_peak: Tensor, down_total: Tensor | None,
        gates: int, training: bool,
    ) -> Tensor:  # fmt: skip
        groups, for_up = fp8_ops.forward_product(x, up, up_peak, training)
        values, row_peaks, row_bounds, down8, down_scale = _activate(groups, gates, down, down_peak)
        peak, bound = row_peaks.amax(), row_bounds.amax()
        ctx.save_for_backward(*for_up, up_total, groups, peak, bound, down, down_peak, down_total)
        ctx.gates = gates
        product = multiply(values, scale_of(peak, VALUES), down8, down_scale, x.dtype, fast=True)
        return (product * (row_peaks / peak)[:, None]).to(x.dtype)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, up_grad, down_grad = _backward(upstream, *ctx.saved_tensors, ctx.gates)
        _, up_needs, _, _, down_needs, *_ = ctx.needs_input_grad
        return (
            x_grad, up_grad if up_needs else None, None, None,
            down_grad if down_needs else None, None, None, None, None,
        )  # fmt: skip


def _new_activations(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values = groups.new_empty(len(groups), groups.shape[1] // 2, dtype=VALUES)
    peaks = groups.new_empty(len(groups), dtype=torch.float32)
    return values, peaks, torch.empty_like(peaks)


@torch.library.custom_op("treadle::fp8_swiglu", mutates_args=())
def _activate(
    groups: Tensor, gates: int, down: Tensor, down_peak: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """v in FP8, each row's peak and max(1.1 |u|, |silu(g)|), and `down` in FP8 with its scale."""
    results = _new_activations(groups)
    kernels().swiglu(groups.contiguous(), gates, *results)
    return *results, *fp8_ops.cast_weight(down, down_peak)


@_activate.register_fake
def _(groups: Tensor, _gates: int, down: Tensor, _peak: Tensor) -> Any:
    return *_new_activations(groups), *fp8_ops.new_weight_cast(down)


# Its writes to the totals can't be declared, as accumulating.py explains.
@torch.library.custom_op("treadle::fp8_swiglu_backward", mutates_args=())
def _backward(
    upstream: Tensor, x_transposed: Tensor, x_scale: Tensor, up: Tensor, up_peak: Tensor,
    up_total: Tensor | None, groups: Tensor, values_peak: Tensor, bound: Tensor,
    down: Tensor, down_peak: Tensor, down_total: Tensor | None, gates: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of `x`, `up` and `down`."""
    straight, transposed, scale = fp8_ops.cast(upstream, None, GRADIENTS, True)
    values_grad = fp8_ops.input_gradient(straight, scale, down, down_peak)
    inner_peak = kernels().peak_of(values_grad) * bound
    inner, inner_transposed, values_transposed = kernels().swiglu_backward(
        groups.contiguous(), gates, values_grad, values_peak, inner_peak
    )
    down_grad = fp8_ops.weight_gradient(
        transposed, scale, values_transposed, scale_of(values_peak, VALUES), down, down_total
    )
    del values_grad, values_transposed  # They are large, and the next results need the room.
    inner8 = (inner, inner_transposed, scale_of(inner_peak, GRADIENTS))
    x_grad, up_grad = fp8_ops.backward_products(
        inner8, x_transposed, x_scale, up, up_peak, up_total
    )
    return x_grad, up_grad, down_grad


@_backward.register_fake
def _(
    upstream: Tensor, _x: Tensor, _x_scale: Tensor, up: Tensor, _up_peak: Tensor,
    up_total: Tensor | None, _groups: Tensor, _values_peak: Tensor, _bound: Tensor,
    down: Tensor, _down_peak: Tensor, down_total: Tensor | None, _gates: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    x_grad = upstream.new_empty(len(upstream), up.shape[1])
    up_grad = fp8_ops.new_weight_gradient(up, up_total)
    return x_grad, up_grad, fp8_ops.new_weight_gradient(down, down_total)
