"""Recognises from the environment what started this process, and which copy it is."""

import contextlib
import json
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import psutil

from treadle import Refused

Env: TypeAlias = Mapping[str, str]

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# The variables for the number of copies and this one's index, overall and then on its node.
_OPEN_MPI = [f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")]
_MPICH = ["PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"]
_MPI = ((_OPEN_MPI, "--map-by slot"), (_MPICH, "-ppn"))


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
    if _ranks_only_echo_slurm(env):
        env = {name: value for name, value in env.items() if name not in RANK_VARIABLES}
    platforms = (_torchrun, _srun, _mpirun, _pytorch_job, _ngc, _sagemaker, _numbered_pods)
    return next((place for platform in platforms if (place := platform(env))), None)


def _ranks_only_echo_slurm(env: Env) -> bool:
    """In an NGC image, pyxis and enroot give each of srun's tasks the variables of one rank.

    They do so even if the task is meant to start one rank for each GPU.
    """
    if "SLURM_STEP_ID" not in env or "TORCHELASTIC_RUN_ID" in env or "LOCAL_WORLD_SIZE" in env:
        return False
    tasks = (None, env.get("SLURM_NTASKS"), env.get("SLURM_STEP_NUM_TASKS"))
    return env.get("RANK") == env.get("SLURM_PROCID") and env.get("WORLD_SIZE") in tasks


def _torchrun(env: Env) -> Placement | None:
    if not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys():
        return None
    agent = "TORCHELASTIC_RUN_ID" in env  # Its own store has the port.
    place = Placement(
        platform="torchrun" if agent else "the environment (RANK, WORLD_SIZE)",
        index=_number(env, "RANK"),
        count=_number(env, "WORLD_SIZE"),
        per_node=_optional(env, "LOCAL_WORLD_SIZE") or _number(env, "WORLD_SIZE"),
        ranks=1,
        address=env.get("MASTER_ADDR"),
        port=None if agent else _optional(env, "MASTER_PORT"),
        patience=60.0 if agent else 900.0,
    )
    if _number(env, "LOCAL_RANK") != place.index % place.per_node:
        raise Refused(
            f"launcher: RANK={place.index} and LOCAL_RANK={env['LOCAL_RANK']} don't fit "
            f"{place.per_node} ranks on each node. Set LOCAL_WORLD_SIZE, the same on all nodes."
        )
    return place


def _srun(env: Env) -> Placement | None:
    count = _optional(env, "SLURM_STEP_NUM_TASKS") or 1
    if "SLURM_STEP_ID" not in env or count == 1 or _is_in_sruns_shell(env):
        return None
    if "," in (spread := env.get("SLURM_STEP_TASKS_PER_NODE", "")):
        raise Refused(f"launcher: srun spread its tasks as {spread}. Give --ntasks-per-node.")
    per_node = count // _number(env, "SLURM_STEP_NUM_NODES")
    return Placement(
        platform="srun",
        index=_number(env, "SLURM_NODEID") * per_node + _number(env, "SLURM_LOCALID"),
        count=count,
        per_node=per_node,
        ranks=1 if per_node > 1 else None,
        address=env.get("MASTER_ADDR") or _resolvable(env.get("SLURMD_NODENAME")),
        port=_optional(env, "MASTER_PORT"),
        patience=300.0,
    )


def _is_in_sruns_shell(env: Env) -> bool:
    """In `srun --ntasks=8 --pty bash`, only the first task lives, and it has a terminal."""
    if "SLURM_PTY_PORT" not in env or _optional(env, "SLURM_PROCID"):
        return False
    # An srun that is started from such a shell inherits the variable, but not the terminal.
    with contextlib.suppress(KeyError, ValueError, psutil.Error):
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    return True


def _mpirun(env: Env) -> Placement | None:
    for names, fill_nodes in _MPI:
        if (_optional(env, names[0]) or 1) == 1:
            continue
        if "SLURM_STEP_ID" in env and names[2] not in env:
            continue  # srun sets PMI_SIZE too.
        count, index, per_node, local_index = (_number(env, name) for name in names)
        if local_index != index % per_node:
            raise Refused(f"launcher: mpirun must fill one node after another: use {fill_nodes}.")
        return Placement(
            platform="mpirun",
            index=index,
            count=count,
            per_node=per_node,
            ranks=1 if per_node > 1 else None,
            address=env.get("MASTER_ADDR"),
            port=_optional(env, "MASTER_PORT"),
            patience=300.0,
        )
    return None


def _pytorch_job(env: Env) -> Placement | None:
    """Here WORLD_SIZE may count GPUs."""
    if "PET_NNODES" not in env:
        return None
    if "PET_NODE_RANK" not in env:
        if env["PET_NNODES"] in ("1", "1:1") or "RANK" in env:
            return None
        raise Refused(
            f"launcher: this is an elastic PyTorchJob (PET_NNODES={env['PET_NNODES']}), whose pods "
            "only torchrun can number. Make the command `torchrun -m treadle train ...`."
        )
    each = env.get("PET_NPROC_PER_NODE", "")
    return Placement(
        platform="PyTorchJob",
        index=_number(env, "PET_NODE_RANK"),
        count=_number(env, "PET_NNODES"),
        ranks=int(each) if each.isdecimal() else None,
        address=env.get("MASTER_ADDR") or env.get("PET_MASTER_ADDR"),
        port=_optional(env, "MASTER_PORT") or _optional(env, "PET_MASTER_PORT"),
    )


def _ngc(env: Env) -> Placement | None:
    if (_optional(env, "NGC_ARRAY_SIZE") or 1) == 1:
        return None
    return Placement(
        platform="NGC",
        index=_number(env, "NGC_ARRAY_INDEX"),
        count=_number(env, "NGC_ARRAY_SIZE"),
        address=env.get("NGC_MASTER_ADDR") or env.get("MASTER_ADDR"),
        port=_optional(env, "MASTER_PORT"),
    )


def _sagemaker(env: Env) -> Placement | None:
    if not {"SM_HOSTS", "SM_CURRENT_HOST"} <= env.keys():
        return None
    try:
        hosts = sorted(json.loads(env["SM_HOSTS"]))
        index = hosts.index(env["SM_CURRENT_HOST"])
    except (ValueError, TypeError):
        raise Refused(
            f"launcher: SM_HOSTS is '{env['SM_HOSTS']}': give a JSON list with SM_CURRENT_HOST."
        ) from None
    if len(hosts) == 1:
        return None
    return Placement(platform="SageMaker", index=index, count=len(hosts), address=hosts[0])


def _numbered_pods(env: Env) -> Placement | None:
    if "RANK" not in env or (_optional(env, "WORLD_SIZE") or 1) == 1:
        return None
    return Placement(
        platform="PyTorchJob",
        index=_number(env, "RANK"),
        count=_number(env, "WORLD_SIZE"),
        address=env.get("MASTER_ADDR"),
        port=_optional(env, "MASTER_PORT"),
    )


def _number(env: Env, name: str) -> int:
    if not env.get(name, "").isdecimal():
        found = f"'{env[name]}'" if name in env else "not set"
        raise Refused(f"launcher: the environment variable {name} is {found}: give a number.")
    return int(env[name])


def _optional(env: Env, name: str) -> int | None:
    return _number(env, name) if env.get(name) else None


def _resolvable(name: str | None) -> str | None:
    """Slurm's name for a node needn't be a host's name."""
    try:
        return name if name and socket.getaddrinfo(name, None) else None
    except OSError:
        return None
