"""Turns ranges of sample indices into this rank's micro-batches, ahead of time."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from treadle.contracts.dataset import Samples
from treadle.contracts.objective import Example
from treadle.nn import Batch
from treadle.plan.plan import Plan

_AHEAD = 2


@dataclass(frozen=True)
class Share:
    """One rank's part of a range of samples."""

    batches: list[Batch]
    targets: float
    bytes: int


@dataclass(frozen=True)
class Feed:
    plan: Plan
    samples: Samples
    seed: int
    data_rank: int
    device: torch.device

    def shares(self, ranges: Iterable[range]) -> Iterator[Share]:
        """A share of each range, on the device. All ranks get equally many batches of one shape."""
        pending: deque[Future[Share]] = deque()
        with ThreadPoolExecutor(1, thread_name_prefix="feed") as thread:
            for indices in ranges:
                pending.append(thread.submit(self._share, indices))
                if len(pending) > _AHEAD:
                    yield self._to_device(pending.popleft().result())
            while pending:
                yield self._to_device(pending.popleft().result())

    def _share(self, indices: range) -> Share:
        ranks, size = self.plan.layout.data_ranks, self.plan.micro_batch
        examples = [self._example(index) for index in indices[self.data_rank :: ranks]]
        filler = examples[0] if examples else self._example(indices[0])
        batches = []
        for first in range(0, math.ceil(len(indices) / ranks), size):
            real = examples[first : first + size]
            batches.append(Batch.of(real + [filler] * (size - len(real)), len(real)))
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            batches = [batch.map(torch.Tensor.pin_memory) for batch in batches]
        targets = sum(float(example.weights.sum(dtype=np.float64)) for example in examples)
        return Share(batches, targets, sum(example.bytes for example in examples))

    def _example(self, index: int) -> Example:
        plan, rng = self.plan, np.random.default_rng([self.seed, index])
        assert plan.codec is not None
        return plan.objective.example(self.samples[index], plan.train.seq_len, plan.codec, rng)

    def _to_device(self, share: Share) -> Share:
        moved = [b.map(lambda t: t.to(self.device, non_blocking=True)) for b in share.batches]
        return Share(moved, share.targets, share.bytes)
