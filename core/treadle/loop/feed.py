"""Turns ranges of sample indices into this rank's micro-batches, ahead of time."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from treadle import tools
from treadle.contracts.dataset import Samples
from treadle.contracts.objective import Example
from treadle.errors import Failed, TreadleError
from treadle.nn import Batch
from treadle.plan.plan import Plan
from treadle.ranks.peers import Peers

_AHEAD = 2


class Unreadable(Failed):
    """Some rank couldn't read its samples. All ranks raise it at the same point."""

    final = False  # The file system may come back, and a deleted cache is prepared again.


@dataclass(frozen=True)
class Share:
    """One rank's part of a range of samples."""

    samples: range
    batches: list[Batch]
    targets: float
    """The summed weight of the targets of all of `samples`, on all ranks. Likewise `bytes`."""
    bytes: float


@dataclass(frozen=True)
class Feed:
    plan: Plan
    samples: Samples | tools.phases.Reading
    seed: int
    data_rank: int
    peers: Peers

    def shares(self, ranges: Iterable[range]) -> Iterator[Share]:
        """A share of each range, on the device. All ranks get equally many batches of one shape."""
        pending: deque[Future[Share]] = deque()
        with ThreadPoolExecutor(1, thread_name_prefix="feed") as thread:
            for indices in ranges:
                pending.append(thread.submit(self._share, indices))
                if len(pending) > _AHEAD:
                    yield self._collect(pending.popleft())
            while pending:
                yield self._collect(pending.popleft())

    def _collect(self, future: Future[Share]) -> Share:
        """Move a share to the device, and add up its counts with the other ranks'."""
        problem, counts = None, [0.0, 0.0]
        try:
            share = future.result()
            counts = [share.targets, share.bytes]
        except (TreadleError, OSError) as error:
            problem = str(error)
        targets, text_bytes, failures = self.peers.sum([*counts, problem is not None])
        if failures:
            raise Unreadable(next(filter(None, self.peers.gather(problem))))
        device = self.peers.fabric.device
        batches = [b.map(lambda t: t.to(device, non_blocking=True)) for b in share.batches]
        copies = self.peers.size / self.plan.layout.data_ranks  # Ranks that have the same share.
        return Share(share.samples, batches, targets / copies, text_bytes / copies)

    def _share(self, indices: range) -> Share:
        """On the host, and with this rank's own counts."""
        ranks, size = self.plan.layout.data_ranks, self.plan.micro_batch
        examples = [self._example(index) for index in indices[self.data_rank :: ranks]]
        filler = examples[0] if examples else self._example(indices[0])
        batches = []
        for first in range(0, math.ceil(len(indices) / ranks), size):
            real = examples[first : first + size]
            batches.append(Batch.of(real + [filler] * (size - len(real)), len(real)))
        if (device := self.peers.fabric.device).type == "cuda":
            torch.cuda.set_device(device)
            batches = [batch.map(torch.Tensor.pin_memory) for batch in batches]
        targets = sum(float(example.weights.sum(dtype=np.float64)) for example in examples)
        return Share(indices, batches, targets, sum(example.bytes for example in examples))

    def _example(self, index: int) -> Example:
        plan, rng = self.plan, np.random.default_rng([self.seed, index])
        assert plan.codec is not None
        return plan.objective.example(self.samples[index], plan.train.seq_len, plan.codec, rng)
