"""Attention as a module of its own, so that strategies and generation can find it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from treadle.nn.batch import Batch

AttentionMask: TypeAlias = Tensor | BlockMask | None


@dataclass
class KVCache:
    """The keys and values so far, while generating."""

    keys: Tensor | None = None
    values: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.keys is not None and self.values is not None:
            keys, values = torch.cat((self.keys, keys), 2), torch.cat((self.values, values), 2)
        self.keys, self.values = keys, values
        return keys, values


class Attention(nn.Module):
    """Takes and returns (sequences, tokens, heads, head width). Keys may have fewer heads."""

    def __init__(self, *, causal: bool = True, dropout: float = 0.0) -> None:
        super().__init__()
        self.causal, self.dropout = causal, dropout
        self.cache: KVCache | None = None
        self.sparse = False
        """Whether compiled kernels may skip masked blocks. The strategy sets it."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask = None) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        grouped = q.shape[1] != k.shape[1]
        if isinstance(mask, BlockMask):
            return _sparse_attention(q, k, v, mask, grouped).transpose(1, 2)
        if self.cache is not None:
            k, v = self.cache.extend(k, v)
            new, total = q.shape[2], k.shape[2]
            mask = torch.ones(new, total, dtype=torch.bool, device=q.device).tril(total - new)
        return functional.scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal and mask is None,
            enable_gqa=grouped,
        ).transpose(1, 2)


def _sparse_attention(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, grouped: bool) -> Tensor:
    scale, width = q.shape[-1] ** -0.5, v.shape[-1]
    # Its kernels take no head narrower than 16.
    q, k, v = (
        t if t.shape[-1] >= 16 else functional.pad(t, (0, 16 - t.shape[-1])) for t in (q, k, v)
    )
    mixed: Any = flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=grouped)
    return mixed[..., :width]  # type: ignore[no-any-return]


def attention_mask(batch: Batch, attention: Attention) -> AttentionMask:
    """The mask that keeps `batch.segments` apart, made once for all modules like `attention`."""
    if batch.segments is None:
        return None
    if attention.sparse and not (attention.dropout and attention.training):
        return _compiled_block_mask()(batch.segments, attention.causal)
    same = batch.segments[:, None, :, None] == batch.segments[:, None, None, :]
    return same.tril() if attention.causal else same


def _block_mask(segments: Tensor, causal: bool) -> BlockMask:
    def allowed(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        same = segments[row, query] == segments[row, key]
        return same & (query >= key) if causal else same

    rows, length = segments.shape
    return create_block_mask(allowed, rows, None, length, length, device=segments.device)


@functools.cache
def _compiled_block_mask() -> Callable[[Tensor, bool], BlockMask]:
    return torch.compile(_block_mask, dynamic=False)
