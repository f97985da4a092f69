"""Shares this machine's GPUs or cores between trials."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from treadle.contracts.hardware import Hardware


def visible_gpus(count: int) -> list[str]:
    """Their names as CUDA_VISIBLE_DEVICES takes them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.replace(" ", "").split(",")[:count] if listed else list(map(str, range(count)))


@dataclass
class Capacity:
    most: int
    """Trials at once."""
    gpus: Sequence[str] = ()
    share_gpus: bool = False
    """Whether a GPU may hold several trials."""
    _taken: dict[Hashable, Sequence[str]] = field(default_factory=dict)

    def is_full(self) -> bool:
        return len(self._taken) >= self.most

    def take(self, holder: Hashable, ranks: int) -> dict[str, str] | None:
        """The environment for a trial with so many ranks here, or None if it must wait."""
        load = {gpu: sum(gpu in held for held in self._taken.values()) for gpu in self.gpus}
        chosen = sorted(self.gpus, key=load.__getitem__)[:ranks]
        if self.is_full() or (not self.share_gpus and any(load[gpu] for gpu in chosen)):
            return None
        self._taken[holder] = chosen
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(chosen)} if chosen else {}
        if ranks and self.most > 1 and "OMP_NUM_THREADS" not in os.environ:
            environment["OMP_NUM_THREADS"] = str(
                max(1, Hardware.host_cores() // (self.most * ranks))
            )
        return environment

    def release(self, holder: Hashable) -> None:
        del self._taken[holder]
