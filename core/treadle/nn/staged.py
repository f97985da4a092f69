"""A network that can be cut between its blocks, for pipeline parallelism."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from treadle.nn.batch import Batch
from treadle.nn.network import Network, Output


class Staged(Network):
    """Write these three methods instead of `forward`. Different ranks may run them.

    Only hidden states as wide as the head's input pass from one to the next. Each method may use
    the batch, and the weights and buffers of its own modules.
    """

    entry: Sequence[str]
    """The modules that `enter` uses. The others outside the blocks belong to `leave`."""

    @abstractmethod
    def enter(self, batch: Batch) -> Tensor:
        """The first block's input."""

    @abstractmethod
    def run_blocks(self, span: range, x: Tensor, batch: Batch) -> Output:
        """Run these of `Structure.blocks`. Losses and metrics add up over the spans."""

    @abstractmethod
    def leave(self, x: Tensor, batch: Batch) -> Tensor:
        """From the last block's output to the hidden states for the head."""

    def forward(self, batch: Batch) -> Output:
        output = self.run_blocks(range(len(self.structure.blocks)), self.enter(batch), batch)
        return dataclasses.replace(output, hidden=self.leave(output.hidden, batch))
