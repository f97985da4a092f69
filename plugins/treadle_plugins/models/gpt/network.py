"""The network of GPT-2 and GPT-3: LayerNorm, learned positions, biases and GELU."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from treadle.nn import (
    Attention,
    AttentionMask,
    Batch,
    Fused,
    Output,
    Staged,
    Structure,
    attention_mask,
    padded,
)
from treadle_plugins.models.initialization import initialize_transformer
from treadle_plugins.models.kernels import residual_ops
from treadle_plugins.models.kernels.attention_ops import project_and_attend
from treadle_plugins.models.kernels.feed_forward_ops import feed_forward
from treadle_plugins.models.kernels.norm_ops import branch


@dataclass(frozen=True, kw_only=True)
class GPTShape:
    vocab_size: int
    layers: int
    width: int
    heads: int
    ffn: int
    positions: int
    tied: bool = True
    norm_eps: float = 1e-5
    dropout: float = 0.0
    init_std: float = 0.02

    @property
    def qkv(self) -> Fused:
        return Fused((self.width // self.heads,) * 3, self.heads)


class Block(nn.Module):
    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.attention_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.qkv = nn.Linear(shape.width, 3 * shape.width)
        self.attention = Attention(dropout=shape.dropout)
        self.out = nn.Linear(shape.width, shape.width)
        self.ffn_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.up = nn.Linear(shape.width, shape.ffn)
        self.down = nn.Linear(shape.ffn, shape.width)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, x: Tensor, mask: AttentionMask) -> Tensor:
        x, normed = branch(x, self.attention_norm)
        heads = project_and_attend(normed, self.qkv, self.attention, mask, self.head_width)
        mixed = self.out(heads.flatten(2))
        x, normed = residual_ops.add_and_branch(x, mixed, self.dropout, self.ffn_norm)
        return residual_ops.add(x, feed_forward(normed, self.up, self.down), self.dropout)


class GPTNetwork(Staged):
    entry = ("embedding", "positions")

    def __init__(self, shape: GPTShape, seq_len: int) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(padded(shape.vocab_size), shape.width)
        self.positions = nn.Embedding(shape.positions, shape.width)
        self.dropout = nn.Dropout(shape.dropout)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.head = nn.Linear(shape.width, padded(shape.vocab_size), bias=False)
        matrices = sum(m.weight.numel() for m in self.modules() if isinstance(m, nn.Linear))
        self.structure = Structure(
            blocks=[f"blocks.{index}" for index in range(shape.layers)],
            head="head",
            ties={"head.weight": "embedding.weight"} if shape.tied else {},
            fused={"blocks.*.qkv": shape.qkv},
            tp={
                "embedding": "embedding",
                "positions": "sequence",
                "blocks.*.qkv": "colwise",
                "blocks.*.out": "rowwise",
                "blocks.*.up": "colwise",
                "blocks.*.down": "rowwise",
            },
            tp_divides={"model.heads": shape.heads, "model.ffn": shape.ffn},
            kv_heads=shape.heads,
            max_positions=shape.positions,
            flops_per_token=6 * matrices + 12 * shape.layers * shape.width * seq_len,
        )

    def enter(self, batch: Batch) -> Tensor:
        x: Tensor = self.dropout(self.embedding(batch.tokens) + self.positions(batch.positions))
        return x

    def run_blocks(self, span: range, x: Tensor, batch: Batch) -> Output:
        mask = attention_mask(batch, self.get_submodule("blocks.0.attention"))  # type: ignore[arg-type]
        for index in span:
            x = self.blocks[index](x, mask)
        return Output(x)

    def leave(self, x: Tensor, batch: Batch) -> Tensor:
        return self.norm(x)  # type: ignore[no-any-return]

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        initialize_transformer(name, tensor, generator, self.shape.init_std, self.shape.layers)
