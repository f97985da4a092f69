"""Throughput between log steps."""

import time

import torch

from treadle.plan.plan import Plan


class Meter:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        self._mfu_per_rate: float | None = None
        self.restart(0)

    def expect(self, seq_len: int) -> None:
        """Attention makes a token's FLOPs depend on the length of the sequences."""
        if peak := self._plan.hardware.flops:
            flops = self._plan.flops_per_token(seq_len)
            self._mfu_per_rate = flops / (peak * self._plan.world_size)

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
