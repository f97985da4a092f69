"""Casts and matmuls in FP8 with one scale for each tensor, as torchao has them.

A tensor is divided by its scale before it is cast. The scale is its peak, or largest magnitude,
over the type's largest value. Values are e4m3, and gradients e5m2, which has more range.

With a few thousand tokens, launching a block's kernels takes the host as long as running them
takes the GPU. So the kernel that casts also gives the scale, and no operator calls another.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle_plugins.strategies import fp8_cublas

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
LEAST_PEAK = 1e-12
SHORT_SUM = 4096
"""With up to this many terms, the tensor cores' own sums err less than bf16 rounds."""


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

    `fast` leaves the whole sum to the tensor cores, which keep few bits. As in torchao, the forward
    pass does so. The backward pass does only for an input's gradient whose sums are short.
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
    """`total += a @ b.T`."""
    if not fp8_cublas.try_to_add(total, a, a_scale, b, b_scale):
        total += multiply(a, a_scale, b, b_scale, torch.bfloat16)


class Matrix(NamedTuple):
    """A layer's weight and its peak."""

    weight: Tensor
    peak: Tensor
    casts: Tensor | None
    """The weight in FP8 and its transpose, as two rows, if the step keeps them.

    Otherwise each pass casts it anew: FSDP2 must be free to drop all of it in between.
    """
    total: Tensor | None
    """Where its gradient is added, as accumulating.py explains."""

    def in_fp8(self) -> tuple[Tensor, Tensor]:
        """With its scale, for a forward pass."""
        if self.casts is None:
            return _cast_weight(self.weight, self.peak)  # type: ignore[no-any-return]
        return self.casts[0].view(self.weight.shape), scale_of(self.peak, VALUES)

    def transposed_in_fp8(self) -> tuple[Tensor, Tensor]:
        """With its scale, inside a backward pass's operator."""
        if self.casts is not None:
            return self.casts[1].view(self.weight.shape[::-1]), scale_of(self.peak, VALUES)
        transposed, scale = _new_weight_cast(self.weight.T, self.peak)
        kernels().cast(self.weight.contiguous(), self.peak, VALUES, None, transposed, scale)
        return transposed, scale


def fill_casts(casts: Tensor, weight: Tensor, peak: Tensor) -> None:
    """As `Matrix.casts` has them."""
    kernels().cast(weight.contiguous(), peak, VALUES, casts[0], casts[1], torch.empty_like(peak))


def _new_weight_cast(weight: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
    return weight.new_empty(weight.shape, dtype=VALUES), torch.empty_like(peak)


@torch.library.custom_op("treadle::fp8_cast_weight", mutates_args=())
def _cast_weight(weight: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
    straight, scale = _new_weight_cast(weight, peak)
    kernels().cast(weight.contiguous(), peak, VALUES, straight, None, scale)
    return straight, scale


@torch.library.custom_op("treadle::fp8_cast_input", mutates_args=())
def _cast_input(x: Tensor, peak: Tensor, training: bool) -> tuple[Tensor, Tensor, Tensor]:
    return cast(x, peak, VALUES, training)


_cast_weight.register_fake(_new_weight_cast)
_cast_input.register_fake(lambda x, _peak, training: _new_casts(x, VALUES, training))


def forward_product(x: Tensor, matrix: Matrix, training: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`x @ weight.T`, and for `weight_gradient` the transpose of `x` in FP8 and its scale."""
    straight, transposed, scale = _cast_input(x, peak_of(x), training)
    return multiply(straight, scale, *matrix.in_fp8(), x.dtype, fast=True), transposed, scale


def backward_products(
    gradient: tuple[Tensor, Tensor, Tensor], x_transposed: Tensor, x_scale: Tensor, matrix: Matrix
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and the weight, from the product's as `cast` returns it."""
    straight, transposed, scale = gradient
    return (
        input_gradient(straight, scale, matrix),
        weight_gradient(transposed, scale, x_transposed, x_scale, matrix),
    )


def input_gradient(gradient: Tensor, scale: Tensor, matrix: Matrix) -> Tensor:
    fast = len(matrix.weight) <= SHORT_SUM
    return multiply(gradient, scale, *matrix.transposed_in_fp8(), matrix.weight.dtype, fast)


def input_gradient_and_peak(
    gradient: Tensor, scale: Tensor, matrix: Matrix
) -> tuple[Tensor, Tensor]:
    from treadle_plugins.strategies import fp8_matmul_kernel  # Needs Triton.

    if len(matrix.weight) <= SHORT_SUM and fp8_matmul_kernel.suits(gradient, matrix.weight.T):
        return fp8_matmul_kernel.product_and_peak(gradient, scale, *matrix.transposed_in_fp8())
    result = input_gradient(gradient, scale, matrix)
    return result, kernels().peak_of(result)


def weight_gradient(
    gradient: Tensor, scale: Tensor, x: Tensor, x_scale: Tensor, matrix: Matrix
) -> Tensor:
    """From the transposes. If it goes to the matrix's total, the result is empty."""
    if matrix.total is None:
        return multiply(gradient, scale, x, x_scale, matrix.weight.dtype)
    add_product(matrix.total.data, gradient, scale, x, x_scale)
    return new_weight_gradient(matrix.weight, matrix.total)


def new_weight_gradient(weight: Tensor, total: Tensor | None) -> Tensor:
    return weight.new_empty(weight.shape if total is None else 0)
