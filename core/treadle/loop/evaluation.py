"""Validation: the same sequences, each counted once, on any layout."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass

import torch

from treadle.contracts.dataset import Samples
from treadle.contracts.strategy import Engine
from treadle.loop.feed import Feed
from treadle.loop.peers import Peers
from treadle.plan import Plan


@dataclass(frozen=True)
class Totals:
    nats: float
    targets: float
    bytes: float

    def metrics(self, prefix: str, suffix: str = "") -> dict[str, float]:
        found = {}
        if self.targets:
            found[f"{prefix}/loss{suffix}"] = self.nats / self.targets
        if self.bytes:
            found[f"{prefix}/bits_per_byte{suffix}"] = self.nats / math.log(2) / self.bytes
        return found


def evaluate(
    plan: Plan, engine: Engine, peers: Peers, samples: Samples, tokens: int | None, prefix: str
) -> dict[str, float]:
    """Loss and bits per byte on the first `tokens` of `samples`, and for each of its sources."""
    sources = {name: part for name, part in samples.sources().items() if len(part)}
    parts = sources or {"": samples}
    most = math.inf if tokens is None else math.ceil(tokens / plan.train.seq_len / len(parts))
    totals = {
        name: _measure(plan, engine, peers, part, int(min(len(part), most)))
        for name, part in parts.items()
    }
    metrics = Totals(*map(sum, zip(*map(astuple, totals.values()), strict=True))).metrics(prefix)
    for name in sources:
        metrics |= totals[name].metrics(prefix, f"/{name}")
    return metrics


def _measure(plan: Plan, engine: Engine, peers: Peers, samples: Samples, count: int) -> Totals:
    device, size = peers.fabric.device, plan.micro_batch * plan.layout.data_ranks
    ranges = (range(first, min(first + size, count)) for first in range(0, count, size))
    nats, targets, text_bytes = torch.zeros((), dtype=torch.float64, device=device), 0.0, 0
    for share in Feed(plan, samples, 0, engine.data_rank, device).shares(ranges):
        for batch in share.batches:
            nats += engine.evaluate(batch)["loss"]
        targets, text_bytes = targets + share.targets, text_bytes + share.bytes
    copies = peers.size / plan.layout.data_ranks
    return Totals(*peers.sum([nats.item(), targets / copies, text_bytes / copies]))
