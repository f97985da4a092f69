"""Joins the other ranks, and talks to them on the host, where it never makes the GPU wait."""

import datetime
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.strategies.ddp import DDPStrategy
from torch import Tensor

from treadle.ranks.rendezvous import open_store

T = TypeVar("T")

NEVER = datetime.timedelta(days=7)
"""The collectives' own timeout. The watchdog enforces `train.timeout`."""


class Peers:
    def __init__(self, device_type: str) -> None:
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = int(os.environ.get("RANK", 0)) if self.size > 1 else 0
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.shape = (self.size // per_node, per_node)
        self.fabric = self._join(device_type)
        self._host = dist.new_group(backend="gloo", timeout=NEVER) if self.size > 1 else None

    @classmethod
    def alone(cls, device_type: str) -> "Peers":
        """For a process that runs a model by itself, whatever its environment says."""
        peers = cls.__new__(cls)
        peers.size, peers.rank, peers.shape, peers._host = 1, 0, (1, 1), None
        peers.fabric = peers._join(device_type)
        return peers

    def _join(self, device_type: str) -> Fabric:
        local_rank = int(os.environ.get("LOCAL_RANK", 0)) if self.size > 1 else 0
        plugins: Any = [_AlreadyStarted(self.rank, local_rank, self.shape)]
        if self.size == 1:
            return Fabric(accelerator=device_type, devices=1, plugins=plugins)
        if device_type == "cuda":
            torch.cuda.set_device(local_rank)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo",
            store=open_store(self.rank, self.size, NEVER),
            rank=self.rank,
            world_size=self.size,
            timeout=NEVER,
        )
        nodes, devices = self.shape
        fabric = Fabric(
            accelerator=device_type,
            devices=devices,
            num_nodes=nodes,
            strategy=DDPStrategy(process_group_backend="nccl" if device_type == "cuda" else "gloo"),
            plugins=plugins,
        )
        fabric.launch()
        return fabric

    def try_devices(self) -> None:
        """A faulty link between GPUs shows at the first collective: have it before slow work."""
        self.sum_on_device(torch.ones(1, device=self.fabric.device)).item()

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        if self._host is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._host)
        return values

    def sum_on_device(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)  # Fabric's own would average.
        return tensor

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        if self._host is None:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation, group=self._host)
        return tensor.tolist()


class _AlreadyStarted(LightningEnvironment):
    """Keeps Fabric from starting processes, or guessing at a cluster from the environment."""

    def __init__(self, rank: int, local_rank: int, shape: tuple[int, int]) -> None:
        super().__init__()
        self._local_rank, self._node = local_rank, rank // shape[1]

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        return self._node
