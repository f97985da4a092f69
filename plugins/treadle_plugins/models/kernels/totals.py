"""Where a fused kernel sends the gradient of a layer's weight."""

from typing import Any

from torch import Tensor

from treadle.nn import Fusion


def weight_and_total(layer: Any) -> tuple[Tensor, Tensor | None]:
    """If the layer's `Fusion` has a total for the kernel to add to, autograd must not add too."""
    total = getattr(Fusion.of(layer), "total", None)
    return layer.weight if total is None else layer.weight.detach(), total
