"""Casts and matmuls in FP8 with one scale for each tensor, as torchao has them.

A tensor is multiplied by `largest value of the type / peak` before it is cast, where its peak is
its largest magnitude. Values are e4m3, and gradients e5m2, which has more range.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
LEAST_PEAK = 1e-12


def kernels() -> Any:
    from treadle_plugins.strategies import fp8_kernels  # Needs Triton.

    return fp8_kernels


def peak_of(x: Tensor) -> Tensor:
    """Row by row first, so that the compiler can find it inside the norm that makes `x`."""
    return x.abs().amax(1).amax().float().clamp(min=LEAST_PEAK)


def _scale(x: Tensor, peak: Tensor) -> Tensor:
    return peak / torch.finfo(x.dtype).max


def multiply(
    a: Tensor, a_peak: Tensor, b: Tensor, b_peak: Tensor, dtype: torch.dtype, fast: bool = False
) -> Tensor:
    """`a @ b.T`, which is the only layout that FP8 matmuls take.

    `fast` leaves the whole sum to the tensor cores, which keep few bits. As in torchao, only the
    forward pass does so.
    """
    a_scale, b_scale = _scale(a, a_peak), _scale(b, b_peak)
    if not a.is_cuda:
        return ((a.float() * a_scale) @ (b.float() * b_scale).T).to(dtype)
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast)


def plain_cast(x: Tensor, peak: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x.float() * (limit / peak)).clamp(-limit, limit).to(dtype)


def _new_casts(
    x: Tensor, _peak: object, dtype: torch.dtype, both: bool
) -> tuple[Tensor, Tensor, Tensor]:
    transposed = x.new_empty(x.shape[::-1] if both else (0,), dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype), transposed, x.new_empty((), dtype=torch.float32)


@torch.library.custom_op("treadle::fp8_cast", mutates_args=())
def cast(
    x: Tensor, peak: Tensor | None, dtype: torch.dtype, both: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in FP8, its transpose if `both`, and its peak, which is found if it isn't given."""
    x = x.contiguous()
    straight, transposed, _ = _new_casts(x, peak, dtype, both)
    peak = kernels().peak_of(x) if peak is None else peak.clone()
    kernels().cast(x, peak, dtype, straight, transposed if both else None)
    return straight, transposed, peak


cast.register_fake(_new_casts)


def cast_transposed(x: Tensor, peak: Tensor) -> Tensor:
    transposed = x.new_empty(x.shape[::-1], dtype=VALUES)
    kernels().cast(x.contiguous(), peak, VALUES, None, transposed)
    return transposed


def add_product(total: Tensor, a: Tensor, a_peak: Tensor, b: Tensor, b_peak: Tensor) -> None:
    """`total += a @ b.T`, with kernels."""
    from treadle_plugins.strategies import fp8_sum_kernels  # Needs Triton.

    if fp8_sum_kernels.suits(total, a.shape[1]):
        fp8_sum_kernels.add_matmul(total, a, b, _scale(a, a_peak) * _scale(b, b_peak))
    else:
        fp8_sum_kernels.add(total, multiply(a, a_peak, b, b_peak, torch.bfloat16))


class Matrix(NamedTuple):
    """A layer's weight, and what its engine may have for it."""

    weight: Tensor
    peak: Tensor | None
    total: Tensor | None
    """Where its gradient is added, as accumulating.py explains."""


def forward_product(
    x: Tensor, weight: Tensor, peak: Tensor | None, training: bool
) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
    """`x @ weight.T`, and the arguments that `backward_products` needs after the gradient.

    The weight is cast again there: FSDP2 must be free to drop all of it until then.
    """
    x8, x_transposed, x_peak = cast(x, peak_of(x), VALUES, training)
    weight8, _, weight_peak = cast(weight, peak, VALUES, False)
    product = multiply(x8, x_peak, weight8, weight_peak, x.dtype, fast=True)
    return product, (x_transposed, x_peak, weight, weight_peak)


def backward_products(
    gradient: tuple[Tensor, Tensor, Tensor],
    x_transposed: Tensor, x_peak: Tensor, weight: Tensor, weight_peak: Tensor, total: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradients of `x` and `weight`, from the product's as `cast` returns it."""
    straight, transposed, peak = gradient
    return (
        input_gradient(straight, peak, weight, weight_peak),
        weight_gradient(transposed, peak, x_transposed, x_peak, weight, total),
    )


def input_gradient(gradient: Tensor, peak: Tensor, weight: Tensor, weight_peak: Tensor) -> Tensor:
    return multiply(gradient, peak, cast_transposed(weight, weight_peak), weight_peak, weight.dtype)


def weight_gradient(
    gradient: Tensor, peak: Tensor, x: Tensor, x_peak: Tensor, weight: Tensor, total: Tensor | None
) -> Tensor:
    """From the transposes. If it goes to `total`, the result is empty."""
    if total is None:
        return multiply(gradient, peak, x, x_peak, weight.dtype)
    add_product(total.data, gradient, peak, x, x_peak)
    return new_weight_gradient(weight, total)


def new_weight_gradient(weight: Tensor, total: Tensor | None) -> Tensor:
    return weight.new_empty(weight.shape if total is None else 0)
