"""The `llama` model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TypeAlias

from pydantic import Field

from treadle import Model, Refused

if TYPE_CHECKING:
    from treadle.nn import Network

Size: TypeAlias = Annotated[int, Field(ge=1)]


@dataclass(kw_only=True)
class Llama(Model):
    """A decoder with RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

    layers: Size | None = None
    """Blocks. The default is 12."""
    width: Size | None = None
    """The size of the hidden states. The default is 768."""
    heads: Size | None = None
    """Attention heads. The default is one for each 64 of the width."""
    kv_heads: Size | None = None
    """Heads for keys and values. The default is `heads`."""
    ffn: Size | None = None
    """The feed-forward layers' inner size. The default is 8/3 of the width, rounded up."""
    tied: bool | None = None
    """Whether the head is the embedding. The default is true."""
    rope_base: Annotated[float, Field(gt=1)] | None = None
    """The base of the rotary frequencies. The default is 10,000."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On attention weights."""
    init_std: Annotated[float, Field(gt=0)] = 0.02
    """Of the initial matrices."""

    def build(self, vocab_size: int, seq_len: int) -> Network:
        from treadle_plugins.models.llama_network import LlamaNetwork, LlamaShape

        width = self.width or 768
        heads = self.heads or max(1, width // 64)
        kv_heads = self.kv_heads or heads
        if width % (2 * heads):
            raise Refused(f"model.heads: {heads} heads don't divide {width} into even parts.")
        if heads % kv_heads:
            raise Refused(f"model.kv_heads: {kv_heads} doesn't divide the {heads} heads.")
        unit = 256 if width >= 512 else 32
        shape = LlamaShape(
            vocab_size=vocab_size,
            layers=self.layers or 12,
            width=width,
            heads=heads,
            kv_heads=kv_heads,
            head_width=width // heads,
            ffn=self.ffn or -(-8 * width // (3 * unit)) * unit,
            tied=self.tied is not False,
            rope_base=self.rope_base or 10_000.0,
            dropout=self.dropout,
            init_std=self.init_std,
        )
        return LlamaNetwork(shape, seq_len)
