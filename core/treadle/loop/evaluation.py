"""Validation: the same sequences, each counted once, on any layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import astuple, dataclass

import torch

from treadle.contracts.dataset import Samples
from treadle.contracts.strategy import Engine
from treadle.loop.feed import Feed
from treadle.plan.plan import Plan
from treadle.ranks.peers import Peers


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
    counts = {name: int(min(len(part), most)) for name, part in parts.items()}
    totals = {name: _measure(plan, engine, peers, parts[name], counts[name]) for name in parts}
    weights = [share / counts[name] for name, share in _shares(samples, sources).items()] or [1.0]
    columns = zip(*map(astuple, totals.values()), strict=True)
    metrics = Totals(*(sum(map(operator.mul, weights, each)) for each in columns)).metrics(prefix)
    for name in sources:
        metrics |= totals[name].metrics(prefix, f"/{name}")
    return metrics


def _shares(samples: Samples, sources: Mapping[str, Samples]) -> dict[str, float]:
    """How much of a mixture each source is. They count alike if it doesn't say."""
    epochs = samples.epochs(10**12)
    shares = {name: epochs.get(name, 0) * len(part) / 10**12 for name, part in sources.items()}
    return shares if any(shares.values()) else dict.fromkeys(sources, 1.0)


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
