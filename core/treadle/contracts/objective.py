"""The `objective` slot: what is predicted from what."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from treadle.contracts.component import Component

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from treadle.contracts.dataset import Sample, Window
    from treadle.contracts.model import Model
    from treadle.contracts.tokenizer import Codec
    from treadle.nn import Batch, Head


@dataclass(frozen=True, kw_only=True)
class Example:
    """One sequence, ready for the model. Every array has `seq_len` entries."""

    tokens: NDArray[Any]
    targets: NDArray[Any]
    weights: NDArray[Any]
    """How much each target counts: 0 where there is none. A step divides by their sum."""
    positions: NDArray[Any] | None = None
    """The default counts from 0."""
    segments: NDArray[Any] | None = None
    """If given, a token attends only to tokens with the same number."""
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """More per-token arrays, for the model or for `Objective.loss`."""
    bytes: int = 0
    """The size of the text that the targets spell, or 0 if bits per byte has no meaning."""


class Objective(Component, ABC):
    causal: ClassVar[bool] = True
    """Whether this needs a network that can't see later tokens, or one that can."""

    @abstractmethod
    def window(self, seq_len: int) -> Window:
        """The samples from which `example` makes sequences of `seq_len` tokens."""

    @abstractmethod
    def example(
        self, sample: Sample, seq_len: int, codec: Codec, rng: np.random.Generator
    ) -> Example:
        """Frame and pad a sample. `rng` depends on its index alone: use no other randomness."""

    def loss(self, head: Head, hidden: Tensor, batch: Batch) -> Tensor:
        """The weighted loss summed over the batch, as a scalar."""
        return head.cross_entropy(hidden, batch.targets, batch.weights)

    def terms(self, head: Head, hidden: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """`loss`, and values to log. They are weighted sums too, and are divided as the loss is."""
        return self.loss(head, hidden, batch), {}

    def metric_names(self) -> Collection[str]:
        """The names in `terms`. They are logged as `train/NAME` and `val/NAME`."""
        return ()

    def frozen_models(self) -> Mapping[str, Model | None]:
        """Models to consult but not train, by name. None is the run's own, as it was at its start.

        They get this run's tokenizer and strategy, and run without gradients or dropout.
        """
        return {}

    def read_frozen(self, name: str, head: Head, hidden: Tensor, batch: Batch) -> Any:
        """What the loss needs of a frozen model's pass, and will find in `batch.frozen[name]`.

        That of a whole step is held at once. Another model's `head` may be kept; the run's own not.
        """
        return hidden
