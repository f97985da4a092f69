"""The `adapter` kind: a way to tune a model while its own weights stay frozen."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.contracts.component import Component

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from treadle.contracts.model import Model, Weights
    from treadle.nn import Network
    from treadle.plan.plan import Plan


class Adapter(Component, ABC):
    """Changes the *base*, which is the network as its model built it, and can fold that back in.

    Checkpoints leave out the frozen parameters of an adapted network. They are made again from the
    run's starting weights, so `starting_tensor` must give the same every time.
    """

    @abstractmethod
    def attach(self, network: Network, model: Model) -> None:
        """Freeze parameters and add others, on the meta device. Modules keep their names.

        A frozen parameter that isn't floating-point keeps its type, so it can hold packed codes.
        """

    @abstractmethod
    def starting_tensor(
        self, network: Network, name: str, base: Weights, generator: Generator
    ) -> Tensor | None:
        """The whole of a tensor that `attach` added or changed, or None for any other."""

    @abstractmethod
    def merged_tensor(self, network: Network, name: str, weights: Weights) -> Tensor | None:
        """The base's tensor `name` with the adapter folded in, or None if that changes nothing."""

    @property
    def formats(self) -> Sequence[str]:
        """What `treadle export --format` can write of the adapter alone."""
        return ()

    def export(self, format: str, plan: Plan, weights: Weights, folder: Path) -> None:
        """Write one of `formats` into an empty folder."""
        raise NotImplementedError
