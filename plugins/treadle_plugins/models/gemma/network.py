"""Gemma 2 and 3, as changes to the Llama family's network."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle.nn import AttentionMask, Batch
from treadle_plugins.models.kernels.norm_ops import RMSNorm
from treadle_plugins.models.llama import rope
from treadle_plugins.models.llama.network import AttentionBlock, LlamaNetwork, LlamaShape


@dataclass(frozen=True, kw_only=True)
class GemmaShape(LlamaShape):
    version: int
    score_divisor: int
    """Attention's scores are divided by its root, and not by that of the head's width."""
    local_rope: tuple[float, rope.Scaling | None] | None
    """The base and the scaling in the blocks with a window, if those have their own."""
    attention_cap: float | None
    logit_cap: float | None


class GemmaNorm(RMSNorm):
    """Its gain is 1 + weight, added in fp32: in bf16 the sum would lose the weight's low bits."""

    def forward(self, x: Tensor) -> Tensor:
        gain = 1 + self.weight.float()
        return functional.rms_norm(x.float(), gain.shape, gain, self.eps).to(x.dtype)


class GemmaBlock(AttentionBlock):
    norm_class = GemmaNorm

    def __init__(self, shape: GemmaShape, layer: int) -> None:
        super().__init__(shape, layer)
        self.attention.cap = shape.attention_cap
        self.attention_out_norm = GemmaNorm(shape.width, shape.norm_eps)
        self.ffn_group = shape.gate_up.sizes[0]
        self.gate_up = nn.Linear(shape.width, 2 * shape.ffn, bias=False)
        self.down = nn.Linear(shape.ffn, shape.width, bias=False)
        self.ffn_out_norm = GemmaNorm(shape.width, shape.norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: AttentionMask) -> Tensor:
        x = x + self.attention_out_norm(self.attend(self.attention_norm(x), cos, sin, mask))
        groups = self.gate_up(self.ffn_norm(x)).unflatten(-1, (-1, 2 * self.ffn_group))
        gate, up = groups.chunk(2, dim=-1)
        inner = (functional.gelu(gate, approximate="tanh") * up).flatten(-2)
        return x + self.ffn_out_norm(self.down(inner))  # type: ignore[no-any-return]


class GemmaNetwork(LlamaNetwork):
    shape: GemmaShape

    def __init__(self, shape: GemmaShape, seq_len: int) -> None:
        super().__init__(shape, seq_len)
        self.norm = GemmaNorm(shape.width, shape.norm_eps)
        self.structure = dataclasses.replace(self.structure, logit_cap=shape.logit_cap)

    def new_block(self, layer: int) -> GemmaBlock:
        return GemmaBlock(self.shape, layer)

    def enter(self, batch: Batch) -> Tensor:
        x = super().enter(batch)
        return x * x.new_full((), self.shape.width**0.5)  # In bf16, Gemma rounds the factor too.

    def rotation(self, positions: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        shape = self.shape
        if window and shape.local_rope:
            cos, sin = rope.rotation(positions, shape.head_width, *shape.local_rope)
        else:
            cos, sin = super().rotation(positions, window)
        # Queries and keys are both rotated, so the scores change by the square of this.
        factor = (shape.head_width / shape.score_divisor) ** 0.25
        return cos * factor, sin * factor

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        if name.endswith("norm.weight"):
            tensor.zero_()
        else:
            super().initialize(name, tensor, generator)
