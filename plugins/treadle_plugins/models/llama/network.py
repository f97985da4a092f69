"""The Llama family's network: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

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
from treadle_plugins.models.kernels.feed_forward_ops import feed_forward
from treadle_plugins.models.kernels.llama_ops import rotate, split_and_rotate, split_heads
from treadle_plugins.models.kernels.norm_ops import RMSNorm, branch


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3.1's: slow rotations are slowed by `factor`, fast ones kept, the rest blended."""

    factor: float
    low: float
    high: float
    original_length: int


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
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    qkv_bias: bool = False
    qk_norm: bool = False
    dropout: float = 0.0
    init_std: float = 0.02
    max_positions: int | None = None

    @property
    def qkv(self) -> Fused:
        queries = self.heads // self.kv_heads * self.head_width
        return Fused((queries, self.head_width, self.head_width), self.kv_heads)

    @property
    def gate_up(self) -> Fused:
        groups = math.gcd(self.kv_heads, self.ffn)
        return Fused((self.ffn // groups,) * 2, groups)


class Block(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.group_shape = (shape.heads // shape.kv_heads + 2, shape.head_width)
        self.ffn_group = shape.gate_up.sizes[0]
        self.attention_norm = RMSNorm(shape.width, shape.norm_eps)
        self.qkv = nn.Linear(shape.width, sum(shape.qkv.sizes) * shape.kv_heads, shape.qkv_bias)
        self.q_norm = RMSNorm(shape.head_width, shape.norm_eps) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape.head_width, shape.norm_eps) if shape.qk_norm else None
        self.attention = Attention(dropout=shape.dropout)
        self.out = nn.Linear(shape.heads * shape.head_width, shape.width, bias=False)
        self.ffn_norm = RMSNorm(shape.width, shape.norm_eps)
        self.gate_up = nn.Linear(shape.width, 2 * shape.ffn, bias=False)
        self.down = nn.Linear(shape.ffn, shape.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: AttentionMask) -> Tensor:
        # Sizes are read off the tensors, which are smaller under tensor parallelism.
        x, normed = branch(x, self.attention_norm)
        groups = self.qkv(normed).unflatten(-1, (-1, *self.group_shape))
        if self.q_norm is None or self.k_norm is None:
            q, k, v = split_and_rotate(groups, cos, sin)
        else:
            q, k, v = split_heads(groups)
            q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        x = x + self.out(self.attention(q, k, v, mask).flatten(2))
        x, normed = branch(x, self.ffn_norm)
        return x + feed_forward(normed, self.gate_up, self.down, self.ffn_group)


class LlamaNetwork(Network):
    def __init__(self, shape: LlamaShape, seq_len: int) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(padded(shape.vocab_size), shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.norm_eps)
        self.head = nn.Linear(shape.width, padded(shape.vocab_size), bias=False)
        matrices = sum(m.weight.numel() for m in self.modules() if isinstance(m, nn.Linear))
        attention = 12 * shape.layers * shape.heads * shape.head_width * seq_len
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

    def forward(self, batch: Batch) -> Output:
        angles = batch.positions[..., None].float() * self._frequencies(batch.tokens.device)
        cos, sin = angles.cos(), angles.sin()
        mask = attention_mask(batch, self.get_submodule("blocks.0.attention"))  # type: ignore[arg-type]
        x = self.embedding(batch.tokens)
        for block in self.blocks:
            x = block(x, cos, sin, mask)
        return Output(self.norm(x))

    def _frequencies(self, device: torch.device) -> Tensor:
        shape = self.shape
        steps = torch.arange(0, shape.head_width, 2, device=device, dtype=torch.float32)
        frequencies: Tensor = 1.0 / shape.rope_base ** (steps / shape.head_width)
        if (scaling := shape.rope_scaling) is None:
            return frequencies
        turns = scaling.original_length * frequencies / (2 * math.pi)
        kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
        return (1 - kept) * frequencies / scaling.factor + kept * frequencies

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        initialize_transformer(name, tensor, generator, self.shape.init_std, self.shape.layers)
