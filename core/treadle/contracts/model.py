"""The `model` slot: settings that yield a `treadle.nn.Network`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

from treadle.contracts.component import Component
from treadle.errors import Refused

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.contracts.adapter import Adapter
    from treadle.contracts.tokenizer import Codec
    from treadle.nn import Network
    from treadle.plan.plan import Plan


class Weights(Protocol):
    """Whole tensors on the CPU, by the network's own names, read one at a time."""

    def __call__(self, name: str, /) -> Tensor | None:
        """The tensor in the network's shape, or None if it isn't among these weights."""


class Model(Component, ABC):
    """An architecture, and where its weights start. It holds no distributed code."""

    @abstractmethod
    def build(self, vocab_size: int, seq_len: int) -> Network:
        """Make the network. This is called on the meta device, so it must read no tensor.

        The embedding and the head have `treadle.nn.padded(vocab_size)` rows.
        """

    @property
    def starts_pretrained(self) -> bool:
        """Whether `starting_weights` will give any, for checks such as the learning rate's."""
        return False

    def pretrained_vocab_size(self) -> int | None:
        """The starting weights' vocabulary, to plan with where their tokenizer can't be read."""
        return None

    def source_revision(self) -> str | None:
        """The exact version that a name for the starting weights now stands for, for lock files."""
        return None

    def prepare(self, codec: Codec) -> str | None:
        """Download any starting weights, before ranks start, and return their fingerprint."""
        return None

    def save(self, folder: Path) -> None:
        """After `prepare`, keep in the run whatever `build` and `export` read from elsewhere."""

    def load(self, folder: Path) -> Self:
        """This model, reading what `save` wrote and not the originals. `folder` may be absent."""
        return self

    def starting_weights(self, network: Network, codec: Codec) -> Weights | None:
        """Pretrained weights. What they lack is filled by `Network.initialize`."""
        return None

    def adaptation(self, plan: Plan) -> Adapter | None:
        """The adapter to attach to what `build` makes. Other methods still get the plain network.

        It is called before there is a `plan.network`.
        """
        return None

    def published_names(self, network: Network, layer: str) -> tuple[str, ...]:
        """What an export calls a linear layer: several names, if it cuts a fused one apart."""
        return (layer,)

    @property
    def exports(self) -> bool:
        """Whether `export` is implemented."""
        return type(self).export is not Model.export

    def export(self, network: Network, weights: Weights, codec: Codec, folder: Path) -> None:
        """Write model and tokenizer into an empty folder for other programs. `network` is meta."""
        raise Refused(f"model: {type(self).__name__} does not implement export().")
