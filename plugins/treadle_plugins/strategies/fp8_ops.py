"""Casts and matmuls in FP8 with one scale for each tensor, as torchao has them.

A tensor is divided by its scale before it is cast. The scale is its peak, or largest magnitude,
over the type's largest value. Values are e4m3, and gradients e5m2, which has more range.

With a few thousand tokens, launching a block's kernels takes the host as long as running them
takes the GPU. So the kernel that casts also gives the scale, and no operator calls another.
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


def scale_of(peak: Tensor, dtype: torch.dtype) -> Tensor:
    return peak / torch.finfo(dtype).max


def multiply(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, fast: bool = False
) -> Tensor:
    """`a @ b.T`, which is the only layout that FP8 matmuls take.

    `fast` leaves the whole sum to the tensor cores, which keep few bits. As in torchao, only the
    forward pass does so.
    """
    if not a.is_cuda:
        return ((a.float() * a_scale) @ (b.float() * b_scale).T).to(dtype)
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast)


def plain_cast(x: Tensor, peak: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x.float() * (limit / peak)).clamp(-limit, limit).to(dtype)


def _new_casts(x: Tensor, dtype: torch.dtype, both: bool) -> tuple[Tensor, Tensor, Tensor]:
    transposed = x.new_empty(x.shape[::-1] if both else (0,), dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype), transposed, x.new_empty((), dtype=torch.float32)


def cast(
    x: Tensor, peak: Tensor | None, dtype: torch.dtype, both: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in FP8, its transpose if `both`, and its scale. A peak that isn't given is found."""
    x = x.contiguous()
    straight, transposed, scale = _new_casts(x, dtype, both)
    peak = kernels().peak_of(x) if peak is None else peak
    kernels().cast(x, peak, dtype, straight, transposed if both else None, scale)
    return straight, transposed, scale


def add_product(total: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
    """`total += a @ b.T`, with kernels."""
    from treadle_plugins.strategies import fp8_sum_kernels  # Needs Triton.

    if fp8_sum_kernels.suits(total, a.shape[1]):
        fp8_sum_kernels.add_matmul(total, a, a_scale, b, b_scale)
    else:
        fp8_sum_kernels.add(total, multiply(a, a_scale, b, b_scale, torch.bfloat16))


class Matrix(NamedTuple):
    """A layer's weight and its peak."""

    weight: Tensor
    peak: Tensor
    total: Tensor | None
    """Where its gradient is added, as accumulating.py explains."""


def forward_product(
    x: Tensor, weight: Tensor, peak: Tensor, training: bool
) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
    """`x @ weight.T`, and the arguments that `backward_products` needs after the gradient.

    The weight is cast again there: FSDP2 must be free to drop all of it until then.
    """
    x8, x_transposed, x_scale, weight8, weight_scale = _casts(x, peak_of(x), weight, peak, training)
    product = multiply(x8, x_scale, weight8, weight_scale, x.dtype, fast=True)
    return product, (x_transposed, x_scale, weight, peak)


@torch.library.custom_op("treadle::fp8_casts", mutates_args=())
def _casts(
    x: Tensor, x_peak: Tensor, weight: Tensor, weight_peak: Tensor, training: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return *cast(x, x_peak, VALUES, training), *cast_weight(weight, weight_peak)


@_casts.register_fake
def _(x: Tensor, _x_peak: Tensor, weight: Tensor, _peak: Tensor, training: bool) -> Any:
    return *_new_casts(x, VALUES, training), *new_weight_cast(weight)


def new_weight_cast(weight: Tensor) -> tuple[Tensor, Tensor]:
    return weight.new_empty(weight.shape, dtype=VALUES), weight.new_empty((), dtype=torch.float32)


def cast_weight(weight: Tensor, peak: Tensor, transpose: bool = False) -> tuple[Tensor, Tensor]:
    """`weight` or its transpose in FP8, and its scale."""
    result, scale = new_weight_cast(weight.T if transpose else weight)
    targets = (None, result) if transpose else (result, None)
    kernels().cast(weight.contiguous(), peak, VALUES, *targets, scale)
    return result, scale


def backward_products(
    gradient: tuple[Tensor, Tensor, Tensor], x_transposed: Tensor, x_scale: Tensor,
    weight: Tensor, weight_peak: Tensor, total: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradients of `x` and `weight`, from the product's as `cast` returns it."""
    straight, transposed, scale = gradient
    return (
        input_gradient(straight, scale, weight, weight_peak),
        weight_gradient(transposed, scale, x_transposed, x_scale, weight, total),
    )


def input_gradient(gradient: Tensor, scale: Tensor, weight: Tensor, weight_peak: Tensor) -> Tensor:
    transposed, weight_scale = cast_weight(weight, weight_peak, transpose=True)
    return multiply(gradient, scale, transposed, weight_scale, weight.dtype)


def weight_gradient(
    gradient: Tensor, scale: Tensor, x: Tensor, x_scale: Tensor,
    weight: Tensor, total: Tensor | None,
) -> Tensor:  # fmt: skip
    """From the transposes. If it goes to `total`, the result is empty."""
    if total is None:
        return multiply(gradient, scale, x, x_scale, weight.dtype)
    add_product(total.data, gradient, scale, x, x_scale)
    return new_weight_gradient(weight, total)


def new_weight_gradient(weight: Tensor, total: Tensor | None) -> Tensor:
    return weight.new_empty(weight.shape if total is None else 0)
