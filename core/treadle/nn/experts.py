"""What a mixture of experts declares, so that it needs no distributed code."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from torch import Tensor, nn


class Experts(nn.Module, ABC):
    """`count` experts, of which a token uses `active`. Its parameters stack them in dimension 0.

    A strategy may leave a rank only some of them, and bring it all ranks' rows for those.
    """

    def __init__(self, count: int, active: int) -> None:
        super().__init__()
        self.count, self.active = count, active
        self.uses_fusion = False
        """Whether its kernels add gradients to its layers' `Fusion` totals, which saves memory."""

    @abstractmethod
    def forward(self, rows: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
        """Each row's output, times its weight. Expert i has the next `sizes[i]` rows, maybe 0."""


class Balancer(ABC):
    """Is given `Output.counts`, summed over a step's micro-batches and all ranks."""

    sizes: Mapping[str, int]
    """The length of each of the counts."""

    @abstractmethod
    def after_step(
        self, counts: Mapping[str, Tensor], buffers: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        """Update the network's buffers in place, and return scalars to log as `train/NAME`."""

    def warnings(self, step: int, metrics: Mapping[str, float]) -> Iterable[str]:
        """What to tell the user, given those scalars at a step that is logged."""
        return ()
