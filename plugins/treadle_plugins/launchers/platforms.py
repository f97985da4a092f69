"""Recognises from the environment what started this process, and which copy it is."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from treadle import Refused


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One of several copies of a command. Each is one rank, or else stands for a whole node."""

    platform: str
    index: int
    count: int
    per_node: int = 1
    """Copies on each node."""
    ranks: int | None = None
    """The ranks that each copy is to start, if the platform says."""
    address: str | None = None
    """Where the others can reach copy 0."""
    port: int | None = None
    """A port that is set aside for that."""
    patience: float = 900.0
    """Seconds by which one copy may start after another. Pods pull images and wait for nodes."""

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count or self.per_node < 1 or self.count % self.per_node:
            raise Refused(
                f"launcher: {self.platform} calls this process number {self.index} of {self.count}"
                f", with {self.per_node} on each node. They must be numbered from 0, with equally "
                "many on every node."
            )

    @property
    def nodes(self) -> int:
        return self.count // self.per_node


def detect(env: Mapping[str, str] = os.environ) -> Placement | None:
    """The innermost platform: torchrun may itself run under srun, or in a pod."""
    if "TREADLE_LEASE" in env or "TREADLE_RENDEZVOUS" in env:
        return None  # Treadle started this process itself.

    def number(name: str) -> int:
        if not env.get(name, "").isdecimal():
            found = f"'{env[name]}'" if name in env else "not set"
            raise Refused(f"launcher: the environment variable {name} is {found}: give a number.")
        return int(env[name])

    def optional(name: str) -> int | None:
        return number(name) if env.get(name) else None

    address, numbered = env.get("MASTER_ADDR"), "RANK" in env and "WORLD_SIZE" in env
    if numbered and "LOCAL_RANK" in env:
        agent = "TORCHELASTIC_RUN_ID" in env  # Its own store has the port.
        place = Placement(
            platform="torchrun" if agent else "the environment (RANK, WORLD_SIZE)",
            index=number("RANK"),
            count=number("WORLD_SIZE"),
            per_node=optional("LOCAL_WORLD_SIZE") or number("WORLD_SIZE"),
            ranks=1,
            address=address,
            port=None if agent else optional("MASTER_PORT"),
            patience=60.0 if agent else 900.0,
        )
        if number("LOCAL_RANK") != place.index % place.per_node:
            raise Refused(
                f"launcher: RANK={place.index} and LOCAL_RANK={env['LOCAL_RANK']} don't fit "
                f"{place.per_node} ranks on each node. Set LOCAL_WORLD_SIZE, the same on all nodes."
            )
        return place
    if "SLURM_STEP_ID" in env and (optional("SLURM_STEP_NUM_TASKS") or 1) > 1:
        count, nodes = number("SLURM_STEP_NUM_TASKS"), number("SLURM_STEP_NUM_NODES")
        if "," in (spread := env.get("SLURM_STEP_TASKS_PER_NODE", "")):
            raise Refused(f"launcher: srun spread its tasks as {spread}. Give --ntasks-per-node.")
        per_node = count // nodes
        return Placement(
            platform="srun",
            index=number("SLURM_NODEID") * per_node + number("SLURM_LOCALID"),
            count=count,
            per_node=per_node,
            ranks=1 if per_node > 1 else None,
            address=address or _resolvable(env.get("SLURMD_NODENAME")),
            port=optional("MASTER_PORT"),
            patience=300.0,
        )
    if (optional("OMPI_COMM_WORLD_SIZE") or 1) > 1:
        index, per_node = number("OMPI_COMM_WORLD_RANK"), number("OMPI_COMM_WORLD_LOCAL_SIZE")
        if number("OMPI_COMM_WORLD_LOCAL_RANK") != index % per_node:
            raise Refused("launcher: mpirun must fill one node after another: use --map-by slot.")
        return Placement(
            platform="mpirun",
            index=index,
            count=number("OMPI_COMM_WORLD_SIZE"),
            per_node=per_node,
            ranks=1 if per_node > 1 else None,
            address=address,
            port=optional("MASTER_PORT"),
            patience=300.0,
        )
    if "PET_NODE_RANK" in env and "PET_NNODES" in env:  # Here WORLD_SIZE may count GPUs.
        each = env.get("PET_NPROC_PER_NODE", "")
        return Placement(
            platform="PyTorchJob",
            index=number("PET_NODE_RANK"),
            count=number("PET_NNODES"),
            ranks=int(each) if each.isdecimal() else None,
            address=address or env.get("PET_MASTER_ADDR"),
            port=optional("MASTER_PORT") or optional("PET_MASTER_PORT"),
        )
    if (optional("NGC_ARRAY_SIZE") or 1) > 1:
        return Placement(
            platform="NGC",
            index=number("NGC_ARRAY_INDEX"),
            count=number("NGC_ARRAY_SIZE"),
            address=env.get("NGC_MASTER_ADDR") or address,
            port=optional("MASTER_PORT"),
        )
    if "RANK" in env and (optional("WORLD_SIZE") or 1) > 1:
        return Placement(
            platform="PyTorchJob",
            index=number("RANK"),
            count=number("WORLD_SIZE"),
            address=address,
            port=optional("MASTER_PORT"),
        )
    return None


def _resolvable(name: str | None) -> str | None:
    """Slurm's name for a node needn't be a host's name."""
    try:
        return name if name and socket.getaddrinfo(name, None) else None
    except OSError:
        return None
