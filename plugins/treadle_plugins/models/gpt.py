"""The `gpt` model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from treadle import Model, Refused
from treadle_plugins.models.huggingface.pretrained import Size

if TYPE_CHECKING:
    from treadle.nn import Network


@dataclass(kw_only=True)
class GPT(Model):
    """The decoder of GPT-2 and GPT-3, with learned positions and a tied head."""

    layers: Size | None = None
    """Blocks. The default is 12."""
    width: Size | None = None
    """The size of the hidden states. The default is 768."""
    heads: Size | None = None
    """Attention heads. The default is one for each 64 of the width."""
    ffn: Size | None = None
    """The feed-forward layers' inner size. The default is four times the width."""
    positions: Size | None = None
    """Learned positions. The default is `train.seq_len`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On embeddings, attention weights and what each layer adds."""
    init_std: Annotated[float, Field(gt=0)] = 0.02
    """Of the initial matrices."""

    def build(self, vocab_size: int, seq_len: int) -> Network:
        from treadle_plugins.models.gpt_network import GPTNetwork, GPTShape

        width = self.width or 768
        heads = self.heads or max(1, width // 64)
        if width % heads:
            raise Refused(f"model.heads: {heads} heads don't divide the width of {width}.")
        shape = GPTShape(
            vocab_size=vocab_size,
            layers=self.layers or 12,
            width=width,
            heads=heads,
            ffn=self.ffn or 4 * width,
            positions=self.positions or seq_len,
            dropout=self.dropout,
            init_std=self.init_std,
        )
        return GPTNetwork(shape, seq_len)
