"""A linear layer with a frozen weight, which may be quantised, and LoRA's matrices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle.nn import Fused, FusesSwiGLU, Network
from treadle_plugins.adapters.lora import feed_forward_in_matmuls, feed_forward_in_swiglu, quantized
from treadle_plugins.adapters.lora.matmul import adapted_linear


def linear_layers(network: Network) -> dict[str, nn.Module]:
    """Those in the blocks, by name. A subclass may compute something else, and is left alone."""
    return {
        name: layer
        for block in network.structure.blocks
        for name, layer in network.get_submodule(block).named_modules(prefix=block)
        if type(layer) is nn.Linear or _is_transposed(layer)
    }


def _is_transposed(layer: nn.Module) -> bool:
    """transformers' `Conv1D`, in GPT-2, is a linear layer whose weight is (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D"


class LoRALinear(nn.Linear, FusesSwiGLU):
    """Projection i of a fused layer has `lora_a_i` and `lora_b_i`, if i is among `parts`."""

    scales: Tensor | None

    def __init__(
        self, layer: Any, *, base: str, fused: Fused | None, parts: Sequence[int], rank: int,
        scale: float,
    ) -> None:  # fmt: skip
        self.was_transposed = _is_transposed(layer)
        outputs, inputs = (layer.weight.T if self.was_transposed else layer.weight).shape
        super().__init__(inputs, outputs, bias=False)
        self.weight.requires_grad_(False)
        self.bias = layer.bias
        self.fused = fused or Fused((outputs,))
        self.is_fused = fused is not None
        self.parts, self.rank, self.scale = tuple(parts), rank, scale
        self.kind = "bf16"
        self.register_parameter("scales", None)
        if shapes := quantized.shapes(base, outputs, inputs):
            self.kind = base
            self.weight = nn.Parameter(torch.empty(shapes[0], dtype=torch.uint8), False)
            self.scales = nn.Parameter(torch.empty(shapes[1]), False)
        for part in parts:
            rows = self.fused.sizes[part] * self.fused.groups
            setattr(self, f"lora_a_{part}", nn.Parameter(torch.empty(rank, inputs)))
            setattr(self, f"lora_b_{part}", nn.Parameter(torch.empty(rows, rank)))

    def forward(self, input: Tensor) -> Tensor:
        a, b = self.joined(self._parameters) if self.parts else (None, None)
        rows = input.reshape(-1, input.shape[-1])
        output = adapted_linear(rows, self.weight, self.scales, self.kind, a, b)
        output = output.view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias

    def joined(self, tensors: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """One A and one scaled B for all projections: each row of B is zero but for its own A."""
        a = torch.cat([tensors[f"lora_a_{part}"] for part in self.parts])
        if not self.is_fused:
            return a, tensors["lora_b_0"] * self.scale
        groups = len(self.weight) // sum(self.fused.sizes)  # Fewer under tensor parallelism.
        pieces = []
        for part, size in enumerate(self.fused.sizes):
            if part in self.parts:
                before = self.parts.index(part) * self.rank
                margins = (before, len(a) - before - self.rank)
                pieces.append(functional.pad(tensors[f"lora_b_{part}"], margins))
            else:
                pieces.append(a.new_zeros(groups * size, len(a)))
        return a, Fused(self.fused.sizes, groups).join(pieces) * self.scale

    def fuses_with(self, down: nn.Module) -> bool:
        """Whether `gated_feed_forward` can stand in for this layer, SwiGLU and `down`."""
        if not isinstance(down, LoRALinear) or (self.parts, down.parts) != ((0, 1), (0,)):
            return False
        for layer in (self, down):
            if layer.bias is not None or layer._forward_hooks or layer._forward_pre_hooks:
                return False
        return feed_forward_in_swiglu.suits(self)

    def gated_feed_forward(self, x: Tensor, down: LoRALinear, gates: int) -> Tensor:
        if feed_forward_in_matmuls.suits(self, down):  # The faster of the two, but not for FP8.
            return feed_forward_in_matmuls.gated_feed_forward(x, self, down, gates)
        return feed_forward_in_swiglu.gated_feed_forward(x, self, down, gates)

    def tp_cuts(self, style: str | None) -> dict[str, int]:
        """What tensor parallelism must divide along with the weight, and along which dimension."""
        if style not in ("colwise", "rowwise"):
            return {}
        dim, matrix = (0, "lora_b") if style == "colwise" else (1, "lora_a")
        names = [f"{matrix}_{part}" for part in self.parts]
        return dict.fromkeys([*names, "scales"] if self.kind == "nf4" else names, dim)

    def stored(self, weight: Tensor, attribute: str) -> Tensor:
        """This layer's `weight` or `scales`, given the weight of the layer that it replaced."""
        weight = weight.T if self.was_transposed else weight
        if self.scales is None:
            return weight
        if torch.cuda.is_initialized():  # A CPU would take minutes for a large model.
            weight = weight.cuda()
        make = quantized.codes_of if attribute == "weight" else quantized.scales_of
        return make(self.kind, weight).cpu()

    def merged(self, tensors: Mapping[str, Any]) -> Tensor:
        """The replaced layer's weight as training saw it, plus the adapter, in fp32."""
        weight: Tensor = tensors["weight"]
        if self.scales is not None:
            weight = quantized.dequantize(self.kind, weight, tensors["scales"], torch.float32)
        if self.parts:
            a, b = self.joined({n: t.float() for n, t in tensors.items() if n.startswith("lora")})
            weight = torch.addmm(weight.float(), b, a)
        return weight.T.contiguous() if self.was_transposed else weight
