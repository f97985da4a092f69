"""BERT's network: attention in both directions, with LayerNorm after each sum."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle.nn import (
    Attention,
    AttentionMask,
    Batch,
    Fused,
    Network,
    Output,
    Structure,
    attention_mask,
    padded,
)
from treadle_plugins.models.initialization import initialize_transformer
from treadle_plugins.models.kernels import residual_ops
from treadle_plugins.models.kernels.attention_ops import project_and_attend
from treadle_plugins.models.kernels.feed_forward_ops import feed_forward


@dataclass(frozen=True, kw_only=True)
class BertShape:
    vocab_size: int
    layers: int
    width: int
    heads: int
    ffn: int
    positions: int
    token_types: int = 2
    norm_eps: float = 1e-12
    dropout: float = 0.0
    init_std: float = 0.02


class Block(nn.Module):
    def __init__(self, shape: BertShape) -> None:
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.qkv = nn.Linear(shape.width, 3 * shape.width)
        self.attention = Attention(causal=False, dropout=shape.dropout)
        self.out = nn.Linear(shape.width, shape.width)
        self.attention_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.up = nn.Linear(shape.width, shape.ffn)
        self.down = nn.Linear(shape.ffn, shape.width)
        self.ffn_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, x: Tensor, mask: AttentionMask) -> Tensor:
        heads = project_and_attend(x, self.qkv, self.attention, mask, self.head_width)
        mixed = self.out(heads.flatten(2))
        x = residual_ops.add_and_norm(x, mixed, self.dropout, self.attention_norm)
        changed = feed_forward(x, self.up, self.down, exact=True)
        return residual_ops.add_and_norm(x, changed, self.dropout, self.ffn_norm)


class BertNetwork(Network):
    def __init__(self, shape: BertShape, seq_len: int) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(padded(shape.vocab_size), shape.width)
        self.positions = nn.Embedding(shape.positions, shape.width)
        self.token_types = nn.Embedding(shape.token_types, shape.width)
        self.embedding_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.dropout = nn.Dropout(shape.dropout)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.transform = nn.Linear(shape.width, shape.width)
        self.norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.head = nn.Linear(shape.width, padded(shape.vocab_size))
        inner = sum(m.weight.numel() for m in self.blocks.modules() if isinstance(m, nn.Linear))
        # At the usual rate of masking, the head runs for 15% of the tokens.
        matrices = inner + 0.15 * (self.transform.weight.numel() + self.head.weight.numel())
        self.structure = Structure(
            blocks=[f"blocks.{index}" for index in range(shape.layers)],
            head="head",
            causal=False,
            ties={"head.weight": "embedding.weight"},
            fused={"blocks.*.qkv": Fused((shape.width // shape.heads,) * 3, shape.heads)},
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

    def forward(self, batch: Batch) -> Output:
        mask = attention_mask(batch, self.get_submodule("blocks.0.attention"))  # type: ignore[arg-type]
        x = self.embedding(batch.tokens) + self.token_types.weight[0]
        x = self.dropout(self.embedding_norm(x + self.positions(batch.positions)))
        for block in self.blocks:
            x = block(x, mask)
        return Output(x)

    def before_head(self, hidden: Tensor) -> Tensor:
        return self.norm(functional.gelu(self.transform(hidden)))  # type: ignore[no-any-return]

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        initialize_transformer(name, tensor, generator, self.shape.init_std, self.shape.layers)
