"""FP8 matmuls with one scale for each tensor: torchao's, and a twin with kernels for the casts.

The compiler's kernels for torchao's casts, which also transpose, fall well short of the memory
bandwidth. The twin has the same types and scales, and tests compare the two. Its matmuls differ
only in how they sum, as fp8_ops.py explains.
"""

from typing import Any

import torch
from torch import Tensor, nn

from treadle import import_extra
from treadle.nn import FusesSwiGLU
from treadle_plugins.strategies import fp8_ops, fp8_swiglu


def convert(block: nn.Module, tp: int, device: torch.device, kernels: bool) -> None:
    """Convert the layers whose pieces FP8 matmuls can take."""
    float8 = import_extra("torchao.float8", "fp8", "train.precision: fp8")

    def fits(layer: nn.Module, _name: str) -> bool:
        return type(layer) is nn.Linear and all(n % (16 * tp) == 0 for n in layer.weight.shape)

    names = [name for name, layer in block.named_modules() if name and fits(layer, name)]
    config = float8.Float8LinearConfig(emulate=device.type == "cpu")
    float8.convert_to_float8_training(block, module_filter_fn=fits, config=config)
    if kernels:
        for name in names:
            block.get_submodule(name).__class__ = Linear


class Linear(nn.Linear, FusesSwiGLU):
    total: Tensor | None = None
    peak: Tensor | None = None
    """The weight's, if the engine finds it once a step."""
    casts: Tensor | None = None

    def matrix_for(self, x: Tensor) -> fp8_ops.Matrix:
        """A pass without gradients may be given other weights than the step's."""
        is_step = torch.is_grad_enabled() and x.requires_grad
        peak, casts, total = (self.peak, self.casts, self.total) if is_step else (None, None, None)
        peak = fp8_ops.peak_of(self.weight.detach()) if peak is None else peak
        weight = self.weight if total is None else self.weight.detach()
        return fp8_ops.Matrix(weight, peak, casts, total)

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        product: Tensor = _Product.apply(rows, *self.matrix_for(input), torch.is_grad_enabled())  # type: ignore[no-untyped-call]
        product = product.view(*input.shape[:-1], -1)
        return product if self.bias is None else product + self.bias

    def fuses_with(self, down: Any) -> bool:
        for layer in (self, down):
            hooked = layer._forward_hooks or layer._forward_pre_hooks  # As by tensor parallelism.
            if type(layer) is not Linear or hooked or layer.bias is not None:
                return False
        return bool(down.weight.shape[1] <= fp8_swiglu.WIDEST)

    def gated_feed_forward(self, x: Tensor, down: Any, gates: int) -> Tensor:
        return fp8_swiglu.feed_forward(x, self.matrix_for(x), down.matrix_for(x), gates)


def begin_step(network: nn.Module, keeps_casts: bool) -> None:
    """Work out what a step's micro-batches share. The weights must be whole."""
    for layer in network.modules():
        if type(layer) is Linear:
            weight = layer.weight.detach()
            peak = fp8_ops.kernels().peak_of(weight)
            # In place, as a CUDA graph would be recorded anew for another address.
            layer.peak = peak if layer.peak is None else layer.peak.copy_(peak)
            if keeps_casts:
                if layer.casts is None:
                    layer.casts = weight.new_empty(2, weight.numel(), dtype=fp8_ops.VALUES)
                fp8_ops.fill_casts(layer.casts, weight, layer.peak)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, peak: Tensor, casts: Tensor | None,
        total: Tensor | None, training: bool,
    ) -> Tensor:  # fmt: skip
        matrix = fp8_ops.Matrix(weight, peak, casts, total)
        product, x_transposed, x_scale = fp8_ops.forward_product(x, matrix, training)
        ctx.save_for_backward(x_transposed, x_scale, *matrix)
        return product

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, weight_grad = _backward(gradient, *ctx.saved_tensors)
        return x_grad, weight_grad if ctx.needs_input_grad[1] else None, None, None, None, None


# Its write to `total` can't be declared, as accumulating.py explains.
@torch.library.custom_op("treadle::fp8_backward", mutates_args=())
def _backward(
    gradient: Tensor, x_transposed: Tensor, x_scale: Tensor,
    weight: Tensor, peak: Tensor, casts: Tensor | None, total: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    gradient8 = fp8_ops.cast(gradient, None, fp8_ops.GRADIENTS, True)
    matrix = fp8_ops.Matrix(weight, peak, casts, total)
    return fp8_ops.backward_products(gradient8, x_transposed, x_scale, matrix)


@_backward.register_fake
def _(
    gradient: Tensor, _x: Tensor, _x_scale: Tensor,
    weight: Tensor, _peak: Tensor, _casts: Tensor | None, total: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x_grad = gradient.new_empty(len(gradient), weight.shape[1])
    return x_grad, fp8_ops.new_weight_gradient(weight, total)
