"""The other ranks, through Fabric: joining them, and the few collectives that the loop needs."""

import datetime
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.collectives.torch_collective import TorchCollective
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.strategies.ddp import DDPStrategy
from torch import Tensor

from treadle.ranks.rendezvous import open_store

T = TypeVar("T")

NEVER = datetime.timedelta(days=7)
"""The timeout for talk between hosts, where the watchdog always sees that a rank is waiting."""
_TRIAL_BYTES = {"cuda": 2**24, "cpu": 2**10}
"""NCCL connects each of its algorithms at first use, and picks one by the size of the message."""


class Peers:
    """All ranks call each method together. Only those that end in `on_device` involve the GPU.

    The others run on the host over gloo, so that they never make it wait for queued kernels.
    """

    def __init__(
        self, device_type: str, size: int | None = None, timeout: datetime.timedelta = NEVER
    ) -> None:
        size = size or int(os.environ.get("WORLD_SIZE", 1))
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", size)) if size > 1 else 1
        self.shape = (size // per_node, per_node)
        plugins: Any = [_LaunchedRanks(size, per_node)]
        self.fabric = Fabric(
            accelerator=device_type,
            num_nodes=size // per_node,
            devices=per_node,
            strategy=_MeetingAtOurStore(timeout=timeout) if size > 1 else "auto",
            plugins=plugins,
        )
        self.fabric.launch()
        self.rank, self.size = self.fabric.global_rank, self.fabric.world_size
        self._devices, self._hosts = TorchCollective(), TorchCollective()
        if size > 1:
            self._hosts.create_group(backend="gloo", timeout=NEVER)

    @classmethod
    def alone(cls, device_type: str) -> "Peers":
        """For a process that runs a model by itself, whatever its environment says."""
        return cls(device_type, size=1)

    def try_devices(self) -> None:
        """A faulty link between GPUs shows at the first collective: have it before slow work."""
        device = self.fabric.device
        for count in (1, _TRIAL_BYTES[device.type] // 4):
            if not self.sum_on_device(torch.ones(count, device=device)).eq(self.size).all():
                raise RuntimeError("A sum over the ranks came out wrong: a link or GPU is faulty.")

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "sum")

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "max")

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        if self.size == 1:
            return [value]
        return self._hosts.all_gather_object([None] * self.size, value)

    def from_main(self, value: T) -> T:
        """Rank 0's value."""
        if self.size == 1:
            return value
        received: T = self._hosts.broadcast_object_list([value], 0, torch.device("cpu"))[0]
        return received

    def barrier(self) -> None:
        self.sum([0])

    def sum_on_device(self, tensor: Tensor) -> Tensor:
        # Not `fabric.all_reduce`, whose barrier would make the host wait for the GPU.
        return self._devices.all_reduce(tensor) if self.size > 1 else tensor

    def broadcast_on_device(self, tensor: Tensor, source: int) -> None:
        """Overwrite a contiguous tensor with rank `source`'s. As bytes, any type can travel."""
        if tensor.numel():
            self._devices.broadcast(tensor.view(-1).view(torch.uint8), source)

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.size == 1:
            return list(values)
        return self._hosts.all_reduce(torch.tensor(values, dtype=torch.float64), operation).tolist()


class _LaunchedRanks(LightningEnvironment):
    """Tells Fabric that a launcher has started the ranks, so that it guesses at no cluster."""

    def __init__(self, size: int, per_node: int) -> None:
        super().__init__()
        self._local_rank = int(os.environ.get("LOCAL_RANK", 0)) if size > 1 else 0
        self._node_rank = int(os.environ.get("RANK", 0)) // per_node if size > 1 else 0

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        return self._node_rank


class _MeetingAtOurStore(DDPStrategy):
    """Fabric's strategy, whose own meeting place would listen on every network interface."""

    def setup_environment(self) -> None:
        if self.root_device.type == "cuda":
            torch.cuda.set_device(self.root_device)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if self.root_device.type == "cuda" else "gloo",
            store=open_store(self.global_rank, self.world_size, NEVER),
            rank=self.global_rank,
            world_size=self.world_size,
            timeout=self._timeout,
        )
        super().setup_environment()
