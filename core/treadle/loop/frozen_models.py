"""Runs the models that an objective consults and doesn't train: a teacher, or the run's own start.

The run's starting model needs no second network. Only the starting values of the pieces that train
are kept, and they change places with the current ones for a pass without gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.contracts.strategy import Engine
from treadle.loop import origin, weights
from treadle.nn import Batch, Head, Root
from treadle.plan.plan import Plan
from treadle.ranks.peers import Peers

Build = Callable[[Plan], tuple[Engine, Root]]


class FrozenModels:
    def __init__(self, plan: Plan, engine: Engine, root: Root, build: Build, peers: Peers) -> None:
        """`engine` and `root` are the run's own. `build` lays another model out beside them."""
        self._plan, self._engine, self._peers = plan, engine, peers
        self._start: dict[str, Tensor] = {}
        self._models = dict.fromkeys(plan.objective.frozen_models(), (engine, root))
        for name, other in plan.frozen_plans.items():
            assert other.codec is not None
            self._models[name] = build(other)
            given = other.model.starting_weights(other.network, other.codec)
            weights.fill(self._models[name][0], other.network, plan.run.seed, given, peers)

    def remember_start(self, parent: Mapping[str, Any] | None) -> None:
        """Read the run's starting values, if they are needed. `parent` is from `origin.pin`."""
        plan, network = self._plan, self._plan.network
        if not plan.keeps_start or self._start:
            return
        starting = origin.starting_weights(plan, origin.pinned_parent(plan, parent))
        declared = network.named_tensors()
        changing = {
            name: shard
            for name, shard in weights.shards_of(self._engine).items()
            if declared[name].requires_grad or name in self._engine.buffers
        }
        wholes = weights.starting_tensors(changing, network, plan.run.seed, starting, self._peers)
        for name, whole in wholes:
            shard = changing[name]
            self._start[name] = torch.empty_like(shard.local).copy_(shard.cut(whole))

    def annotate(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """The batches with `Batch.frozen` filled in. All ranks call this together."""
        for name, (engine, root) in self._models.items():
            if engine is self._engine:
                self._swap()
            try:
                batches = [self._read(name, engine, root, batch) for batch in batches]
            finally:
                if engine is self._engine:
                    self._swap()
        return batches

    def _read(self, name: str, engine: Engine, root: Root, batch: Batch) -> Batch:
        found: dict[str, Any] = dict(batch.frozen)

        def read(head: Head, hidden: Tensor, own_part: Batch) -> None:
            found[name] = self._plan.objective.read_frozen(name, head, hidden, own_part)

        root.instead_of_loss = read
        try:
            engine.evaluate(batch)
        finally:
            root.instead_of_loss = None
        return batch.replace(frozen=found)

    @torch.no_grad()
    def _swap(self) -> None:
        shards = weights.shards_of(self._engine)
        for name, other in self._start.items():
            current = shards[name].local.clone()
            shards[name].local.copy_(other)
            other.copy_(current)
        self._engine.weights_changed()
