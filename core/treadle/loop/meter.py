"""Throughput between log steps."""

import time

import torch

from treadle.plan.plan import Plan


class Meter:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._device = device
        flops = plan.network.structure.flops_per_token or 6 * plan.parameter_count
        peak = plan.hardware.flops
        self._mfu_per_rate = flops / (peak * plan.world_size) if peak else None
        self.restart(0)

    def restart(self, tokens: int) -> None:
        self._tokens, self._time = tokens, time.perf_counter()

    def read(self, tokens: int) -> dict[str, float]:
        """Since the last reading or restart. The device must have caught up."""
        rate = (tokens - self._tokens) / (time.perf_counter() - self._time)
        self.restart(tokens)
        metrics = {"perf/tokens_per_s": rate}
        if self._mfu_per_rate:
            metrics["perf/mfu"] = rate * self._mfu_per_rate
        if self._device.type == "cuda":
            metrics["perf/peak_gib"] = torch.cuda.max_memory_allocated(self._device) / 2**30
        return metrics
