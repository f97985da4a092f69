"""The model's settings. torch is imported only in `build`, so that recipes load quickly."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from treadle import Finding, Model, Plan

if TYPE_CHECKING:
    from treadle.nn import Network

Size = Annotated[int, Field(ge=1)]


@dataclass(kw_only=True)
class MoE(Model):
    """A decoder in which each token goes through a few of each block's feed-forward experts."""

    api_version = 1

    layers: Size = 4
    """Blocks."""
    width: Size = 256
    """The size of the hidden states."""
    heads: Size = 4
    """Attention heads."""
    experts: Size = 8
    """Experts in each block."""
    active: Size = 2
    """Experts that each token goes through."""
    balance: Annotated[float, Field(ge=0)] = 0.01
    """The weight of the loss that spreads each sequence over the experts."""

    def check(self, plan: Plan) -> Iterator[Finding]:
        if self.width % self.heads:
            yield Finding("error", "model.heads", f"{self.heads} doesn't divide {self.width}.")
        if self.active > self.experts:
            message = f"{self.active} is more than the {self.experts} experts."
            yield Finding("error", "model.active", message, f"model.active={self.experts}")

    def build(self, vocab_size: int, seq_len: int) -> Network:
        from treadle_moe.network import MoENetwork

        return MoENetwork(self, vocab_size, seq_len)
