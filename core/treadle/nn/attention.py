"""Attention as a module of its own, so that strategies and generation can find it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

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
    """Takes and returns (sequences, tokens, heads, head width). Keys may have fewer heads.

    Causal attention may have a `window`, the number of tokens that each sees, itself included, and
    a `cap`, with which a score s becomes cap × tanh(s / cap).
    """

    def __init__(
        self, *, causal: bool = True, dropout: float = 0.0,
        window: int | None = None, cap: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if not causal and (window or cap):
            raise ValueError("Only causal attention can have a window or a cap.")
        self.causal, self.dropout, self.window, self.cap = causal, dropout, window, cap
        self.cache: KVCache | None = None
        self.sparse = False
        """Whether compiled kernels may skip masked blocks. The strategy sets it."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask = None) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if isinstance(mask, BlockMask):
            return _sparse_attention(q, k, v, mask, self.cap).transpose(1, 2)
        if self.cache is not None:
            k, v = self.cache.extend(k, v)
        new, total = q.shape[2], k.shape[2]
        if self.cache is not None or _needs_mask(self, total):
            seen = torch.ones(new, total, dtype=torch.bool, device=q.device).tril(total - new)
            seen = seen.triu(total - new - self.window + 1) if self.window else seen
            mask = seen if mask is None else mask & seen
        dropout = self.dropout if self.training else 0.0
        if self.cap:
            k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
            scores = _capped(self.cap, (q @ k.mT).float() * q.shape[-1] ** -0.5)
            shares = scores.where(cast(Tensor, mask), -torch.inf).softmax(-1).to(v.dtype)
            return (functional.dropout(shares, dropout) @ v).transpose(1, 2)
        causal, grouped = self.causal and mask is None, q.shape[1] != k.shape[1]
        return functional.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, dropout_p=dropout, is_causal=causal, enable_gqa=grouped
        ).transpose(1, 2)


def _needs_mask(attention: Attention, length: int) -> bool:
    """Whether it asks for more than the plain causal kernels can do."""
    return bool(attention.cap) or length > (attention.window or length)


def _capped(cap: float, scores: Tensor) -> Tensor:
    return cap * torch.tanh(scores / cap)


def _sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, cap: float | None
) -> Tensor:
    scale, width, grouped = q.shape[-1] ** -0.5, v.shape[-1], q.shape[1] != k.shape[1]
    # Its kernels take no head narrower than 16.
    q, k, v = (
        t if t.shape[-1] >= 16 else functional.pad(t, (0, 16 - t.shape[-1])) for t in (q, k, v)
    )
    change = (lambda score, _row, _head, _query, _key: _capped(cap, score)) if cap else None
    mixed: Any = flex_attention(q, k, v, change, mask, scale=scale, enable_gqa=grouped)
    return mixed[..., :width]  # type: ignore[no-any-return]


def attention_mask(batch: Batch, attention: Attention) -> AttentionMask:
    """The mask that keeps `batch.segments` apart, made once for all modules like `attention`."""
    segments = batch.segments
    if attention.sparse and not (attention.dropout and attention.training):
        if segments is None and batch.seq_len and _needs_mask(attention, batch.seq_len):
            segments = batch.tokens.new_zeros(len(batch.tokens), batch.seq_len, dtype=torch.int32)
        if segments is not None:
            return _compiled_block_mask()(segments, attention.causal, attention.window)
    if segments is None:
        return None
    same = segments[:, None, :, None] == segments[:, None, None, :]
    return same.tril() if attention.causal else same


def _block_mask(segments: Tensor, causal: bool, window: int | None = None) -> BlockMask:
    def allowed(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        same = segments[row, query] == segments[row, key]
        same = same & (query - key < window) if window else same
        return same & (query >= key) if causal else same

    rows, length = segments.shape
    return create_block_mask(allowed, rows, None, length, length, device=segments.device)


@functools.cache
def _compiled_block_mask() -> Callable[[Tensor, bool, int | None], BlockMask]:
    return torch.compile(_block_mask, dynamic=False)
