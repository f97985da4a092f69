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
        ctx: Any, x: Tensor,
        up_weight: Tensor, up_peak: Tensor, up_casts: Tensor | None, up_total: Tensor | None,
        weight: Tensor, peak: Tensor, casts: Tensor | None, total: Tensor | None,
        gates: int, training: bool,
    ) -> Tensor:  # fmt: skip
        up = Matrix(up_weight, up_peak, up_casts, up_total)
        down = Matrix(weight, peak, casts, total)
        groups, x_transposed, x_scale = fp8_ops.forward_product(x, up, training)
        values, row_peaks, row_bounds = _activate(groups, gates)
        values_peak, bound = row_peaks.amax(), row_bounds.amax()
        ctx.save_for_backward(*up, *down, x_transposed, x_scale, groups, values_peak, bound)
        ctx.gates = gates
        values_scale = scale_of(values_peak, VALUES)
        product = multiply(values, values_scale, *down.in_fp8(), x.dtype, fast=True)
        return (product * (row_peaks / values_peak)[:, None]).to(x.dtype)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, up_grad, down_grad = _backward(upstream, *ctx.saved_tensors, ctx.gates)
        _, up_needs, _, _, _, down_needs, *_ = ctx.needs_input_grad
        return (
            x_grad, up_grad if up_needs else None, None, None, None,
            down_grad if down_needs else None, None, None, None, None, None,
        )  # fmt: skip


def _new_activations(groups: Tensor, _gates: int) -> tuple[Tensor, Tensor, Tensor]:
    values = groups.new_empty(len(groups), groups.shape[1] // 2, dtype=VALUES)
    peaks = groups.new_empty(len(groups), dtype=torch.float32)
    return values, peaks, torch.empty_like(peaks)


@torch.library.custom_op("treadle::fp8_swiglu", mutates_args=())
def _activate(groups: Tensor, gates: int) -> tuple[Tensor, Tensor, Tensor]:
    """v in FP8, and each row's peak and max(1.1 |u|, |silu(g)|)."""
    results = _new_activations(groups, gates)
    kernels().swiglu(groups.contiguous(), gates, *results)
    return results


_activate.register_fake(_new_activations)


# Its writes to the totals can't be declared, as accumulating.py explains.
@torch.library.custom_op("treadle::fp8_swiglu_backward", mutates_args=())
def _backward(
    upstream: Tensor,
    up_weight: Tensor, up_peak: Tensor, up_casts: Tensor | None, up_total: Tensor | None,
    weight: Tensor, peak: Tensor, casts: Tensor | None, total: Tensor | None,
    x_transposed: Tensor, x_scale: Tensor, groups: Tensor, values_peak: Tensor, bound: Tensor,
    gates: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of `x`, `up` and `down`."""
    up, down = Matrix(up_weight, up_peak, up_casts, up_total), Matrix(weight, peak, casts, total)
    straight, transposed, scale = fp8_ops.cast(upstream, None, GRADIENTS, True)
    values_grad, values_grad_peak = fp8_ops.input_gradient_and_peak(straight, scale, down)
    inner_peak = values_grad_peak * bound
    inner, inner_transposed, values_transposed = kernels().swiglu_backward(
        groups.contiguous(), gates, values_grad, values_peak, inner_peak
    )
    down_grad = fp8_ops.weight_gradient(
        transposed, scale, values_transposed, scale_of(values_peak, VALUES), down
    )
    del values_grad, values_transposed  # They are large, and the next results need the room.
    inner8 = (inner, inner_transposed, scale_of(inner_peak, GRADIENTS))
    x_grad, up_grad = fp8_ops.backward_products(inner8, x_transposed, x_scale, up)
    return x_grad, up_grad, down_grad


@_backward.register_fake
def _(upstream: Tensor, *saved: Any) -> tuple[Tensor, Tensor, Tensor]:
    up, down = Matrix(*saved[:4]), Matrix(*saved[4:8])
    return (
        upstream.new_empty(len(upstream), up.weight.shape[1]),
        fp8_ops.new_weight_gradient(up.weight, up.total),
        fp8_ops.new_weight_gradient(down.weight, down.total),
    )
