"""The Llama family's network: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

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
from treadle_plugins.models.kernels import attention_ops
from treadle_plugins.models.kernels.feed_forward_ops import feed_forward
from treadle_plugins.models.kernels.llama_ops import rotate, split_and_rotate, split_heads
from treadle_plugins.models.kernels.norm_ops import RMSNorm, branch
from treadle_plugins.models.llama import rope


@dataclass(frozen=True, kw_only=True)
class LlamaShape:
    vocab_size: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    ffn: int
    tied: bool
    rope_base: float
    rope_scaling: rope.Scaling | None = None
    norm_eps: float = 1e-5
    qkv_bias: bool = False
    qk_norm: bool = False
    dropout: float = 0.0
    init_std: float = 0.02
    max_positions: int | None = None
    window: int | None = None
    full_layers: tuple[int, ...] = ()
    """The blocks that see the whole sequence although there is a window."""

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.full_layers else self.window

    @property
    def qkv(self) -> Fused:
        queries = self.heads // self.kv_heads * self.head_width
        return Fused((queries, self.head_width, self.head_width), self.kv_heads)

    @property
    def gate_up(self) -> Fused:
        groups = math.gcd(self.kv_heads, self.ffn)
        return Fused((self.ffn // groups,) * 2, groups)


class AttentionBlock(nn.Module):
    """The first half of a block. A subclass adds the feed-forward layers, and `forward`."""

    norm_class = RMSNorm

    def __init__(self, shape: LlamaShape, layer: int) -> None:
        super().__init__()
        norm = partial(self.norm_class, eps=shape.norm_eps)
        self.group_shape = (shape.heads // shape.kv_heads + 2, shape.head_width)
        self.attention_norm = norm(shape.width)
        self.qkv = nn.Linear(shape.width, sum(shape.qkv.sizes) * shape.kv_heads, shape.qkv_bias)
        self.q_norm = norm(shape.head_width) if shape.qk_norm else None
        self.k_norm = norm(shape.head_width) if shape.qk_norm else None
        self.attention = Attention(dropout=shape.dropout, window=shape.window_of(layer))
        self.out = nn.Linear(shape.heads * shape.head_width, shape.width, bias=False)
        self.ffn_norm = norm(shape.width)

    def attend(self, normed: Tensor, cos: Tensor, sin: Tensor, mask: AttentionMask) -> Tensor:
        # Sizes are read off the tensors, which are smaller under tensor parallelism.
        groups = self.qkv(normed).unflatten(-1, (-1, *self.group_shape))
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = split_heads(groups)
            q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
            heads = self.attention(q, k, v, mask)
        elif attention_ops.suits(self.attention, mask, (*groups.shape[:3], groups.shape[4])):
            heads = attention_ops.attend(self.attention, groups, cos, sin)
        else:
            heads = self.attention(*split_and_rotate(groups, cos, sin), mask)
        return self.out(heads.flatten(2))  # type: ignore[no-any-return]


class Block(AttentionBlock):
    def __init__(self, shape: LlamaShape, layer: int = 0) -> None:
        super().__init__(shape, layer)
        self.ffn_group = shape.gate_up.sizes[0]
        self.gate_up = nn.Linear(shape.width, 2 * shape.ffn, bias=False)
        self.down = nn.Linear(shape.ffn, shape.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: AttentionMask) -> Tensor:
        x, normed = branch(x, self.attention_norm)
        x = x + self.attend(normed, cos, sin, mask)
        x, normed = branch(x, self.ffn_norm)
        return x + feed_forward(normed, self.gate_up, self.down, self.ffn_group)


class LlamaNetwork(Staged):
    entry = ("embedding",)

    def __init__(self, shape: LlamaShape, seq_len: int) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(padded(shape.vocab_size), shape.width)
        self.blocks = nn.ModuleList(self.new_block(layer) for layer in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.norm_eps)
        self.head = nn.Linear(shape.width, padded(shape.vocab_size), bias=False)
        matrices = sum(m.weight.numel() for m in self.modules() if isinstance(m, nn.Linear))
        keys = sum(min(seq_len, shape.window_of(i) or seq_len) for i in range(shape.layers))
        attention = 12 * shape.heads * shape.head_width * keys
        self.structure = Structure(
            blocks=[f"blocks.{index}" for index in range(shape.layers)],
            head="head",
            ties={"head.weight": "embedding.weight"} if shape.tied else {},
            fused={"blocks.*.qkv": shape.qkv, "blocks.*.gate_up": shape.gate_up},
            tp={
                "embedding": "embedding",
                "blocks.*.qkv": "colwise",
                "blocks.*.out": "rowwise",
                "blocks.*.gate_up": "colwise",
                "blocks.*.down": "rowwise",
            },
            tp_divides={
                "model.heads": shape.heads,
                "model.kv_heads": shape.kv_heads,
                "model.ffn": shape.ffn,
            },
            kv_heads=shape.kv_heads,
            max_positions=shape.max_positions,
            flops_per_token=6 * matrices + attention,
        )

    def new_block(self, layer: int) -> AttentionBlock:
        return Block(self.shape, layer)

    def enter(self, batch: Batch) -> Tensor:
        return self.embedding(batch.tokens)  # type: ignore[no-any-return]

    def run_blocks(self, span: range, x: Tensor, batch: Batch) -> Output:
        for block, inputs in self.blocks_with_inputs(span, batch):
            x = block(x, *inputs)
        return Output(x)

    def leave(self, x: Tensor, batch: Batch) -> Tensor:
        return self.norm(x)  # type: ignore[no-any-return]

    def blocks_with_inputs(
        self, span: range, batch: Batch
    ) -> Iterator[tuple[AttentionBlock, tuple[Tensor, Tensor, AttentionMask]]]:
        """Each block with its cosines, sines and mask, which those with one window share."""
        by_window = {}
        for layer in span:
            block = cast(AttentionBlock, self.blocks[layer])
            if (window := block.attention.window) not in by_window:
                cos, sin = self.rotation(batch.positions, window)
                by_window[window] = (cos, sin, attention_mask(batch, block.attention))
            yield block, by_window[window]

    def rotation(self, positions: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """The cosines and sines for the blocks that have this `window`."""
        shape = self.shape
        return rope.rotation(positions, shape.head_width, shape.rope_base, shape.rope_scaling)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        initialize_transformer(name, tensor, generator, self.shape.init_std, self.shape.layers)
