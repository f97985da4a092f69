"""An adapted layer's matmuls, with no gradient for its frozen weight W.

    forward    low = x Aᵀ      y  = x Wᵀ + low Bᵀ
    backward   u   = dy B      dx = dy W + u A       dA = uᵀ x      dB = dyᵀ low

Both sums are one operation, which the compiler can't look into. Otherwise it would keep each
dequantised weight for the backward pass, and add the thin product in a pass of its own.
"""

from typing import Any

import torch
from torch import Tensor

from treadle_plugins.adapters.lora import quantized


def adapted_linear(
    x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, a: Tensor | None, b: Tensor | None
) -> Tensor:
    """`x` is a matrix. `kind` says how `weight` is held. Without an adapter, A and B are None."""
    return _AdaptedLinear.apply(x, weight, scales, kind, a, b)  # type: ignore[no-any-return, no-untyped-call]


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scales: Tensor | None, kind: str,
        a: Tensor | None, b: Tensor | None,
    ) -> Tensor:  # fmt: skip
        ctx.kind = kind
        if a is None or b is None:
            ctx.save_for_backward(None, weight, scales, None, None, None)
            return frozen_matmul(x, weight, scales, kind, False, None, None)  # type: ignore[no-any-return]
        low = x @ a.T
        ctx.save_for_backward(x, weight, scales, a, b, low)
        return frozen_matmul(x, weight, scales, kind, False, low, b.T)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales, a, b, low = ctx.saved_tensors
        u = da = db = dx = None
        if a is not None:
            u = dy @ b
            da, db = u.T @ x, dy.T @ low
        if ctx.needs_input_grad[0]:
            dx = frozen_matmul(dy, weight, scales, ctx.kind, True, u, a)
        return dx, None, None, None, da, db


@torch.library.custom_op("treadle::frozen_matmul", mutates_args=())
def frozen_matmul(
    x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, backward: bool,
    low: Tensor | None, thin: Tensor | None,
) -> Tensor:  # fmt: skip
    """`x Wᵀ + low thin`, or in the backward pass `x W + low thin`."""
    if scales is not None and has_fp8_matmul(x, weight, kind):
        from treadle_plugins.adapters.lora import fp8_kernels  # Needs Triton.

        result, row_scales = fp8_kernels.unscaled_product(x, weight, scales, backward)
        fp8_kernels.scale_and_add(result, row_scales, low, thin)
        return result
    if scales is not None:
        weight = quantized.dequantize(kind, weight, scales, x.dtype)
    matrix = weight if backward else weight.T
    if low is None or thin is None:
        return x @ matrix
    # In this order, the large matmul adds the thin one's result as it writes its own.
    return (low @ thin).addmm_(x, matrix)


@frozen_matmul.register_fake
def _(
    x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, backward: bool, *_: object
) -> Tensor:
    inputs = 2 * weight.shape[1] if kind == "nf4" else weight.shape[1]
    return x.new_empty(len(x), inputs if backward else len(weight))


def has_fp8_matmul(x: Tensor, weight: Tensor, kind: str) -> bool:
    """Where there is none, an FP8 base only saves memory."""
    if kind != "fp8" or not x.is_cuda or x.dtype != torch.bfloat16:
        return False
    is_aligned = all(size % 16 == 0 for size in weight.shape)
    return is_aligned and torch.cuda.get_device_capability(x.device) >= (8, 9)
