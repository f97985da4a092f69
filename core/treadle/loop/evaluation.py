"""Validation: the same sequences, each counted once, on any layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from treadle.contracts.dataset import Samples
from treadle.contracts.strategy import Engine
from treadle.loop.feed import Feed
from treadle.nn import Batch
from treadle.plan.plan import Plan
from treadle.ranks.peers import Peers

_MANY = 10**12
"""So many samples that a mixture's shares of them are its weights."""

Annotate = Callable[[Sequence[Batch]], Sequence[Batch]]
"""`FrozenModels.annotate`, if the objective has any."""


@dataclass(frozen=True)
class Totals:
    sums: Mapping[str, float]
    """The loss, and the objective's metrics."""
    targets: float
    bytes: float

    def metrics(self, prefix: str, suffix: str = "") -> dict[str, float]:
        found = {}
        if self.targets:
            found = {f"{prefix}/{k}{suffix}": v / self.targets for k, v in self.sums.items()}
        if self.bytes:
            found[f"{prefix}/bits_per_byte{suffix}"] = self.sums["loss"] / math.log(2) / self.bytes
        return found


def evaluate(
    plan: Plan,
    engine: Engine,
    peers: Peers,
    samples: Samples,
    tokens: int | None,
    prefix: str,
    annotate: Annotate = list,
) -> dict[str, float]:
    """Loss and bits per byte on the first `tokens` of `samples`, and for each of its sources."""
    sources = {name: part for name, part in samples.sources().items() if len(part)}
    parts = sources or {"": samples}
    most = math.inf if tokens is None else math.ceil(tokens / plan.train.seq_len / len(parts))
    counts = {name: int(min(len(part), most)) for name, part in parts.items()}
    totals = {
        name: _measure(plan, engine, peers, parts[name], counts[name], annotate) for name in parts
    }
    if not sources:
        return totals[""].metrics(prefix)
    # Each source's mean sample counts as much as that source does in training.
    weights = {name: share / counts[name] for name, share in _shares(samples, sources).items()}
    mixture = Totals(
        sums={
            key: sum(weights[name] * totals[name].sums[key] for name in sources)
            for key in ("loss", *plan.objective.metric_names())
        },
        targets=sum(weights[name] * totals[name].targets for name in sources),
        bytes=sum(weights[name] * totals[name].bytes for name in sources),
    )
    metrics = mixture.metrics(prefix)
    for name in sources:
        metrics |= totals[name].metrics(prefix, f"/{name}")
    return metrics


def _shares(samples: Samples, sources: Mapping[str, Samples]) -> dict[str, float]:
    """Each source's share of a mixture's samples. They count alike if it doesn't say."""
    epochs = samples.epochs(_MANY)
    drawn = {name: epochs.get(name, 0) * len(part) for name, part in sources.items()}
    if not any(drawn.values()):
        return dict.fromkeys(sources, 1.0)
    return {name: count / _MANY for name, count in drawn.items()}


def _measure(
    plan: Plan, engine: Engine, peers: Peers, samples: Samples, count: int, annotate: Annotate
) -> Totals:
    size = plan.micro_batch * plan.layout.data_ranks
    ranges = (range(first, min(first + size, count)) for first in range(0, count, size))
    names = ["loss", *plan.objective.metric_names()]
    sums = torch.zeros(len(names), dtype=torch.float64, device=peers.fabric.device)
    targets = text_bytes = 0.0
    for share in Feed(plan, samples, 0, engine.data_rank, peers).shares(ranges):
        for batch in annotate(share.batches):
            totals = engine.evaluate(batch)
            sums += torch.stack([totals[name].double() for name in names])
        targets += share.targets
        text_bytes += share.bytes
    return Totals(dict(zip(names, peers.sum(sums.tolist()), strict=True)), targets, text_bytes)
