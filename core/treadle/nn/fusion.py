"""How a model learns that one kernel may do the work of its linear layers and of more."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass
class Fusion:
    """Permission to do the work of an `nn.Linear` or `Attention` in a kernel, without calling it.

    A strategy grants it on a Hopper GPU, to bf16 layers that it has neither divided nor wrapped.
    """

    total: Tensor | None = None
    """If set, the kernel adds the weight's gradient here, and doesn't pass it through autograd."""

    def grant(self, layer: nn.Module) -> None:
        vars(layer)["_fusion"] = self

    @staticmethod
    def of(layer: nn.Module) -> Fusion | None:
        """What was granted, unless the layer has hooks, which a kernel would skip."""
        if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks:
            return None
        return getattr(layer, "_fusion", None)


class FusesSwiGLU:
    """A base for a layer that replaces a gate and up projection, and has kernels of its own.

    The layer's outputs are by turns `gates` gates, and as many values that they gate.
    """

    def fuses_with(self, down: nn.Module) -> bool:
        """Whether `gated_feed_forward` can do the work of this layer and of `down`."""
        return False

    def gated_feed_forward(self, x: Tensor, down: Any, gates: int) -> Tensor:
        """`down(silu(gate) * value)`, for the gates and values in `self(x)`."""
        raise NotImplementedError
