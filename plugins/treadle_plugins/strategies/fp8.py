"""FP8 matmuls with one scale for each tensor: torchao's, and a twin with kernels for the casts.

The compiler's kernels for torchao's casts, which also transpose, fall well short of the memory
bandwidth. The twin has the same types, scales and matmuls, and tests compare the two.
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
            block.get_submodule(name).__class__ = _Linear


class _Linear(nn.Linear, FusesSwiGLU):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        product: Tensor = _Product.apply(rows, self.weight, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
        product = product.view(*input.shape[:-1], -1)
        return product if self.bias is None else product + self.bias

    def fuses_with(self, down: Any) -> bool:
        for layer in (self, down):
            hooked = layer._forward_hooks or layer._forward_pre_hooks  # As by tensor parallelism.
            if type(layer) is not _Linear or hooked or layer.bias is not None:
                return False
        return bool(down.weight.shape[1] <= fp8_swiglu.WIDEST)

    def gated_feed_forward(self, x: Tensor, down: Any, gates: int) -> Tensor:
        return fp8_swiglu.feed_forward(x, self.weight, down.weight, gates)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, training: bool) -> Tensor:
        product, needed = fp8_ops.forward_product(x, weight, training)
        ctx.save_for_backward(*needed)
        return product

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (*_backward(gradient, *ctx.saved_tensors), None)


@torch.library.custom_op("treadle::fp8_backward", mutates_args=())
def _backward(
    gradient: Tensor, x_transposed: Tensor, x_peak: Tensor, weight: Tensor, weight_peak: Tensor
) -> tuple[Tensor, Tensor]:
    gradient8 = fp8_ops.cast(gradient, None, fp8_ops.GRADIENTS, True)
    return fp8_ops.backward_products(gradient8, x_transposed, x_peak, weight, weight_peak)


_backward.register_fake(
    lambda g, _x, _peak, w, _: (g.new_empty(len(g), w.shape[1]), w.new_empty(w.shape))
)
