"""The devices that a run is planned for."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

from treadle.errors import Refused, did_you_mean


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

    @classmethod
    def detect(cls) -> Hardware:
        """This machine's GPUs, or its CPU if none is visible."""
        import psutil
        import torch

        if not torch.cuda.is_available():
            return cls(kind="cpu", name="CPU", memory=psutil.virtual_memory().total)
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
        )

    @classmethod
    def named(cls, name: str, count: int = 1) -> Hardware:
        """A GPU that needn't be here, such as `h100-80gb`."""
        for known, gib, teraflops, capability in _GPUS:
            if name.lower() in (known, known.partition("-")[0]):
                gpu = cls(kind="cuda", name=known, memory=int(gib * 2**30), capability=capability)
                return dataclasses.replace(gpu, count=count, flops=teraflops * 1e12)
        raise Refused(f"Unknown GPU '{name}'. {did_you_mean(name, (g[0] for g in _GPUS))}")


# Name, usable GiB, dense bf16 TFLOP/s, compute capability.
_GPUS = (
    ("h100-80gb", 79.1, 989, (9, 0)),
    ("h100-pcie", 79.1, 756, (9, 0)),
    ("h200-141gb", 139.7, 989, (9, 0)),
    ("b200-180gb", 178.3, 2250, (10, 0)),
    ("a100-80gb", 79.1, 312, (8, 0)),
    ("a100-40gb", 39.4, 312, (8, 0)),
    ("l40s-48gb", 44.4, 362, (8, 9)),
    ("l4-24gb", 22.0, 121, (8, 9)),
    ("a10-24gb", 22.0, 125, (8, 6)),
    ("4090-24gb", 23.5, 165, (8, 9)),
)
