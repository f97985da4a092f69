"""Casts and matmuls in FP8 with one scale for each tensor, as torchao has them.

A tensor is multiplied by `largest value of the type / peak` before it is cast, where its peak is
its largest magnitude. Values are e4m3, and gradients e5m2, which has more range.
"""

from typing import Any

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


def multiply(
    a: Tensor, a_peak: Tensor, b: Tensor, b_peak: Tensor, dtype: torch.dtype, fast: bool = False
) -> Tensor:
    """`a @ b.T`, which is the only layout that FP8 matmuls take."""
    a_scale, b_scale = a_peak / torch.finfo(a.dtype).max, b_peak / torch.finfo(b.dtype).max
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


def forward_product(
    x: Tensor, weight: Tensor, training: bool
) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
    """`x @ weight.T`, and the arguments that `backward_products` needs after the gradient.

    The weight is cast again there: FSDP2 must be free to drop all of it until then.
    """
    x8, x_transposed, x_peak = cast(x, peak_of(x), VALUES, training)
    weight8, _, weight_peak = cast(weight, None, VALUES, False)
    product = multiply(x8, x_peak, weight8, weight_peak, x.dtype, fast=True)
    return product, (x_transposed, x_peak, weight, weight_peak)


def backward_products(
    gradient: tuple[Tensor, Tensor, Tensor],
    x_transposed: Tensor, x_peak: Tensor, weight: Tensor, weight_peak: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradients of `x` and `weight`, from the product's as `cast` returns it."""
    straight, transposed, peak = gradient
    return (
        multiply(straight, peak, cast_transposed(weight, weight_peak), weight_peak, weight.dtype),
        multiply(transposed, peak, x_transposed, x_peak, weight.dtype),
    )
