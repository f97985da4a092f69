"""The `strategy` slot: settings that yield an `Engine`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from treadle.contracts.component import Component

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from torch import Tensor

    from treadle.nn import Batch, Root, Shard
    from treadle.plan.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a run is spread over its devices, whose number is the product of the degrees."""

    name: str
    replicas: int = 1
    """Groups that each hold the whole state and see different sequences."""
    shards: int = 1
    """Ranks that divide the state and see different sequences."""
    cp: int = 1
    """Ranks that divide the state and each sequence."""
    tp: int = 1
    """Ranks that divide each matrix."""
    stages: int = 1
    """Ranks that divide the blocks."""
    stage_blocks: tuple[int, ...] = ()
    """The number of blocks in each stage of a pipeline. Those ranks take the stages in turn."""
    ep: int = 1
    """Ranks that divide the experts. They are among the `shards` × `tp`, and add no devices."""
    gathers: bool = False
    """Whether each block's weights are gathered when it runs, as FSDP does."""
    keeps_gathered: bool = False
    """Whether they then stay gathered until the step's last backward pass."""
    keeps_gradients: bool = False
    """Whether their gradients stay whole until then, and so are summed over ranks once."""
    offload: bool = False
    """Whether master weights, gradients and optimizer state live in host memory."""
    keeps_casts: bool = field(default=False, compare=False)
    """Whether the blocks' weights are cast to FP8 once a step, which takes 2 bytes for each."""

    @property
    def data_ranks(self) -> int:
        """The number of shares into which a batch is divided."""
        return self.replicas * self.shards

    @property
    def devices(self) -> int:
        return math.prod((self.replicas, self.shards, self.cp, self.tp, self.stages))

    @property
    def is_whole(self) -> bool:
        """Whether every device holds the whole model all the time."""
        return not self.gathers and self.devices == self.replicas

    @property
    def interleave(self) -> int:
        """The stages that each rank runs."""
        return max(1, len(self.stage_blocks) // self.stages)

    def passes(self, micro_batches: int) -> int:
        """With the empty ones that fill a pipeline. Interleaving takes them in equal rounds."""
        count = max(micro_batches, self.stages)
        while self.interleave > 1 and count % (count // self.stages):
            count += 1
        return count

    def __str__(self) -> str:
        names = ("replicas", "shards", "cp", "tp", "stages", "interleave", "ep")
        parts = [f"{name}={getattr(self, name)}" for name in names if getattr(self, name) > 1]
        parts += ["offload"] if self.offload else []
        parts += ["sum once"] if self.keeps_gradients else []
        parts += ["cast once"] if self.keeps_casts else []
        return self.name + (f" ({', '.join(parts)})" if parts else "")


class Engine(ABC):
    """A model laid out on the devices, as one rank sees it. All ranks call each method together.

    Methods that run the model return this rank's share of `Root.forward`'s totals: summed over all
    ranks, the shares count every sequence once.
    """

    data_rank: int
    """Which of the `Layout.data_ranks` shares of a batch this rank gets."""
    parameters: Mapping[str, Shard]
    """This rank's pieces of the master weights, allocated but unset. A tied weight appears once."""
    buffers: Mapping[str, Shard]
    """Likewise the buffers."""

    @abstractmethod
    def weights_changed(self) -> None:
        """Catch up after `parameters` were written to."""

    def working_copies(self) -> dict[str, Tensor]:
        """For `Update.copies`: a new dict of copies of `parameters` that an updater may write."""
        return {}

    def weights_updated(self, stale: Collection[str]) -> None:
        """Like `weights_changed`, but of the `working_copies` only `stale` need refreshing."""
        self.weights_changed()

    @abstractmethod
    def forward_backward(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Run a step's micro-batches, replacing the gradients. All ranks get equally many."""

    @abstractmethod
    def gradients(self) -> Mapping[str, Tensor]:
        """For each trainable parameter, its piece of the gradient summed over all ranks."""

    @abstractmethod
    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        """Run one micro-batch without gradients or dropout."""

    @abstractmethod
    def logits(self, tokens: Tensor) -> Tensor:
        """The whole vocabulary's logits after each row of `tokens`, which all ranks pass alike."""


class Strategy(Component, ABC):
    """Lays a model out on the devices. It reads `Network.structure`, and knows no model by name."""

    @abstractmethod
    def layout(self, plan: Plan) -> Layout:
        """The degrees of parallelism for `plan.world_size` ranks."""

    @abstractmethod
    def build(self, root: Root, plan: Plan, fabric: Fabric) -> Engine:
        """Move `root` from the meta device to `fabric.device`, as `plan.train` asks."""
