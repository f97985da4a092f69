"""What the parts of the loop share: this process's place in the run, and where training stands."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from treadle import tools
from treadle.console import log
from treadle.contracts.optimizer import Updater
from treadle.contracts.strategy import Engine
from treadle.plan.plan import Plan
from treadle.ranks.peers import Peers
from treadle.ranks.watchdog import Watchdog
from treadle.store.folder import RunFolder
from treadle.store.lease import Lease
from treadle.store.skips import Skip, next_kept


@dataclass(frozen=True)
class Rank:
    """One process of a run."""

    folder: RunFolder
    peers: Peers
    lease: Lease
    watchdog: Watchdog

    @property
    def is_main(self) -> bool:
        return self.peers.rank == 0

    def say(self, message: str) -> None:
        if self.is_main:
            log.info(message)


@dataclass
class Requests:
    """What callbacks on this rank have asked for, until the ranks have acted on it."""

    logged: dict[str, float | Tensor] = field(default_factory=dict)
    save: bool = False
    stop_reason: str | None = None


class TrainState:
    """All that a checkpoint holds, and that a restore sets."""

    def __init__(self, plan: Plan, engine: Engine) -> None:
        assert plan.steps is not None
        self.plan, self.engine, self.steps = plan, engine, plan.steps
        self._begin()

    def start_over(self) -> None:
        """Forget all, as a new process would have, except the engine. A restore must follow."""
        del self.updater  # First, so that two never share the device.
        self.plan = self.plan.replace(callbacks=self.plan.config.build("callbacks"))
        self._begin()

    def _begin(self) -> None:
        self.updater = _build_updater(self.plan, self.engine)
        self.step = 0
        self.tokens = 0
        self.position = 0
        """The index of the next training sample, unless that is skipped."""
        self.skips: list[Skip] = []
        self.reading: tools.phases.Reading
        """The training samples, which depend on `skips`. It is set before the first step."""
        self.metrics: dict[str, float] = {}
        """This step's row of metrics.jsonl so far."""
        self.owes_validation = False
        """Whether this step's validation has begun and not ended. Its row is then unwritten."""
        self.finished = False
        self.parent: dict[str, Any] | None = None
        """Which checkpoint of `run.parent` the run began with, for `origin.pinned_parent`."""
        self.requests = Requests()

    def remaining_samples(self, last_step: int, size: int) -> Iterator[range]:
        """The indices of the `size` samples of each step up to `last_step`."""
        position = self.position
        for _ in range(last_step - self.step):
            first = next_kept(position, self.skips)
            position = first + size
            yield range(first, position)

    def advance(self, samples: range) -> None:
        """Move on to the step that trains on `samples`."""
        self.step += 1
        self.tokens += self.plan.stretch_at(self.step).step_tokens
        self.position = samples.stop
        self.metrics = {}


def _build_updater(plan: Plan, engine: Engine) -> Updater:
    declared = plan.network.named_tensors()
    frozen = {name for name, tensor in declared.items() if not tensor.requires_grad}
    trainable = {name: shard for name, shard in engine.parameters.items() if name not in frozen}
    return plan.optimizer.build(trainable, plan.network, plan.run.seed)
