"""The devices that a run is planned for."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from treadle.errors import Refused, did_you_mean

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    kind: Literal["cpu", "cuda"]
    name: str
    memory: int
    """Usable bytes on each GPU, or on the host."""
    count: int = 1
    """Devices on each node."""
    flops: float | None = None
    """The maker's dense bf16 FLOP/s, which MFU is a share of, if known."""
    capability: tuple[int, int] = (0, 0)
    origin: Literal["detected", "named", "guessed"] = "named"
    """`detected` is this machine. What `guessed` hardware lacks is only warned of."""

    @classmethod
    def detect(cls) -> Hardware:
        """This machine's GPUs, or its CPU if none is visible."""
        import torch

        if not torch.cuda.is_available():
            return cls(kind="cpu", name="CPU", memory=host_memory(), origin="detected")
        gpu = torch.cuda.get_device_properties(0)
        words = gpu.name.lower().replace("-", " ").split()
        family = "h100-pcie" if {"h100", "pcie"} <= {*words} else None
        known = [g for g in _GPUS if g[0] == family or g[0].partition("-")[0] in words]
        return cls(
            kind="cuda",
            name=gpu.name,
            memory=gpu.total_memory,
            count=torch.cuda.device_count(),
            flops=min(known, key=lambda g: g[0] != family)[2] * 1e12 if known else None,
            capability=(gpu.major, gpu.minor),
            origin="detected",
        )

    @classmethod
    def named(cls, name: str, count: int = 1) -> Hardware:
        """A GPU that needn't be here, such as `h100-80gb`."""
        # A family alone, such as `a100`, is the first of its kind.
        for known, gib, teraflops, capability in _GPUS:
            if name.lower() in (known, known.partition("-")[0]):
                gpu = cls(kind="cuda", name=known, memory=int(gib * 2**30), capability=capability)
                return dataclasses.replace(gpu, count=count, flops=teraflops * 1e12)
        raise Refused(f"Unknown GPU '{name}'. {did_you_mean(name, (g[0] for g in _GPUS))}")

    @staticmethod
    def host_cores() -> int:
        """The cores that this process may keep busy: those it is bound to, or its CPU quota."""
        limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
        for limit in _cgroup_limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            limits.append(math.ceil(limit[0] / limit[1]))  # Microseconds to use, in each period.
        return min(limits)


def host_memory() -> int:
    """The bytes that this process may have: the machine's, or a container's or a job's limit."""
    import psutil

    limits = _cgroup_limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([psutil.virtual_memory().total, *(limit[0] for limit in limits)])


def _cgroup_limits(controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in those files, from each control group around this process that sets them."""
    try:
        groups = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in groups:
        if controllers and controller not in controllers.split(","):
            continue
        for group in (own := Path(path.lstrip("/")), *own.parents):
            files = [_CGROUPS / controllers / group / name for name in (v1 if controllers else v2)]
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                numbers = [int(word) for file in files for word in file.read_text().split()]
                if numbers and numbers[0] > 0:
                    yield numbers


# Name, usable GiB, dense bf16 TFLOP/s, compute capability.
_GPUS = (
    ("h100-80gb", 79.1, 989, (9, 0)),
    ("h100-pcie", 79.1, 756, (9, 0)),
    ("h200-141gb", 139.7, 989, (9, 0)),
    ("b200-180gb", 178.3, 2250, (10, 0)),
    ("a100-80gb", 79.1, 312, (8, 0)),
    ("a100-40gb", 39.4, 312, (8, 0)),
    ("a6000-48gb", 47.4, 155, (8, 6)),
    ("l40s-48gb", 44.4, 362, (8, 9)),
    ("l4-24gb", 22.0, 121, (8, 9)),
    ("a10-24gb", 22.0, 125, (8, 6)),
    ("4090-24gb", 23.5, 165, (8, 9)),
)
