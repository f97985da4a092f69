"""FP8 matmuls with one scale for each tensor: torchao's, and a twin with kernels for the casts.

The compiler's kernels for torchao's casts, which also transpose, fall well short of the memory
bandwidth. The twin has the same types, scales and matmuls, and tests compare the two.
"""

from typing import Any

import torch
from torch import Tensor, nn

from treadle import import_extra

_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


def convert(block: nn.Module, tp: int, device: torch.device, kernels: bool) -> None:
    """Convert the layers whose pieces FP8 matmuls can take."""
    float8 = import_extra("torchao.float8", "fp8", "train.precision: fp8")

    def fits(layer: nn.Module, _name: str) -> bool:
        return type(layer) is nn.Linear and all(n % (16 * tp) == 0 for n in layer.weight.shape)

    names = [name for name, layer in block.named_modules() if name and fits(layer, name)]
    config = float8.Float8LinearConfig(emulate=device.type == "cpu")
    float8.convert_to_float8_training(block, module_filter_fn=fits, config=config)
    for name in names if kernels else ():
        block.get_submodule(name).__class__ = _Linear


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        product: Tensor = _Product.apply(rows, self.weight, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
        product = product.view(*input.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, training: bool) -> Tensor:
        x8, transposed, x_peak = _cast(x, _VALUES, training)
        weight8, _, weight_peak = _cast(weight, _VALUES, False)
        # The weight is cast again later: FSDP2 must be free to drop all of it until then.
        ctx.save_for_backward(transposed, x_peak, weight, weight_peak)
        return _multiply(x8, x_peak, weight8, weight_peak, x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (*_backward(gradient, *ctx.saved_tensors), None)


def _multiply(
    a: Tensor, a_peak: Tensor, b: Tensor, b_peak: Tensor, dtype: torch.dtype, fast: bool = False
) -> Tensor:
    """`a @ b.T`, which is the only layout that FP8 matmuls take."""
    scales = a_peak / torch.finfo(a.dtype).max, b_peak / torch.finfo(b.dtype).max
    return torch._scaled_mm(a, b.T, *scales, out_dtype=dtype, use_fast_accum=fast)


def _new_casts(x: Tensor, dtype: torch.dtype, both: bool) -> tuple[Tensor, Tensor, Tensor]:
    transposed = x.new_empty(x.shape[::-1] if both else (0,), dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype), transposed, x.new_empty((), dtype=torch.float32)


@torch.library.custom_op("treadle::fp8_cast", mutates_args=())
def _cast(x: Tensor, dtype: torch.dtype, both: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in FP8, its transpose if `both`, and its largest magnitude."""
    from treadle_plugins.strategies import fp8_kernels  # Needs Triton.

    straight, transposed, _ = _new_casts(x, dtype, both)
    peak = fp8_kernels.peak_of(x := x.contiguous())
    fp8_kernels.cast(x, peak, dtype, straight, transposed if both else None)
    return straight, transposed, peak


@torch.library.custom_op("treadle::fp8_backward", mutates_args=())
def _backward(
    gradient: Tensor, x_transposed: Tensor, x_peak: Tensor, weight: Tensor, weight_peak: Tensor
) -> tuple[Tensor, Tensor]:
    from treadle_plugins.strategies import fp8_kernels

    straight, transposed, peak = _cast(gradient, _GRADIENTS, True)
    weight_transposed = weight.new_empty(weight.shape[::-1], dtype=_VALUES)
    fp8_kernels.cast(weight.contiguous(), weight_peak, _VALUES, None, weight_transposed)
    return (
        _multiply(straight, peak, weight_transposed, weight_peak, gradient.dtype),
        _multiply(transposed, peak, x_transposed, x_peak, weight.dtype),
    )


_cast.register_fake(_new_casts)
_backward.register_fake(
    lambda g, _x, _peak, w, _: (g.new_empty(len(g), w.shape[1]), w.new_empty(w.shape))
)
