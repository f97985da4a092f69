"""Takes all ranks through a save together, while training goes on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from treadle.errors import Failed, Refused
from treadle.loop.weights import shards_of
from treadle.nn import Shard
from treadle.store import rows
from treadle.store.checkpoints import state
from treadle.store.checkpoints.writing import Files, Writer, staged_size

if TYPE_CHECKING:
    from treadle.loop.trainer import Trainer
    from treadle.plan.plan import Plan

T = TypeVar("T")


@dataclass(frozen=True)
class _Pending:
    step: int
    facts: Mapping[str, Any]
    files: Future[Files]


class Saver:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._pending: _Pending | None = None
        peers, path = trainer.peers, trainer.folder.checkpoints.path
        self._writer = Writer(path, peers.rank, trainer.lease, peers.fabric.device)

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.files.done()

    def reserve(self) -> None:
        engine, optimizer = self._trainer.engine, self._trainer.plan.optimizer
        owned = [shard.local for shard in engine.parameters.values() if shard.owner]
        state_bytes = optimizer.state_bytes * sum(tensor.numel() for tensor in owned)
        spare = 1 << 20
        self._writer.reserve(staged_size(shards_of(engine).values()) + int(state_bytes) + spare)

    def snapshot(self) -> tuple[dict[str, Shard], Any]:
        """The optimizer's and the callbacks' state, as tensors and JSON."""
        trainer = self._trainer
        tensors: dict[str, Shard] = {}
        callbacks = {name: hooks.state_dict() for name, hooks in trainer.plan.callbacks.items()}
        parts = {"optimizer": trainer.updater.state_dict(), "callbacks": callbacks}
        first = trainer.peers.rank == 0
        skeleton = {key: state.flatten(part, key, tensors, first) for key, part in parts.items()}
        skeleton["callback_kinds"] = callback_kinds(trainer.plan)
        weights = shards_of(trainer.engine)
        for key, shard in tensors.items():
            if shard.name != key and _box(shard) != _box(weights.get(shard.name)):
                raise Refused(
                    f"{key}: this Shard isn't laid out like a weight called '{shard.name}', so it "
                    "couldn't be loaded. Make it with ctx.engine.parameters[name].like(tensor)."
                )
        return tensors, skeleton

    def start(self) -> None:
        self.finish()
        trainer, ctx = self._trainer, self._trainer.ctx
        model, tree = shards_of(trainer.engine), trainer.plan.config.tree
        facts = {
            "samples": trainer.position,
            "tokens": ctx.tokens,
            "final": ctx.finished,
            "metrics": dict(ctx.metrics),
            "layout": str(trainer.plan.layout),
            "seq_len": trainer.plan.train.seq_len,
            "optimizer": trainer.plan.config.identity["optimizer"],
            "seed": tree["run"]["seed"],
            "fingerprints": trainer.fingerprints,
            "shapes": {name: list(shard.shape) for name, shard in model.items()},
        }
        with trainer.watchdog.excused():
            tensors, skeleton = self.snapshot()
            self._check_whole([*model.values(), *tensors.values()])
            files = self._writer.start(ctx.step, model, tensors, skeleton)
        self._pending = _Pending(ctx.step, facts, files)

    def finish(self) -> None:
        """Wait for the save in progress, if there is one, and make it a checkpoint."""
        if (pending := self._pending) is None:
            return
        self._pending, trainer = None, self._trainer
        written = self._on_all(pending.step, pending.files.result)

        def commit() -> None:
            if trainer.peers.rank == 0:
                for file in (trainer.folder.metrics_file, trainer.folder.texts_file):
                    rows.sync(file)
                files = {name: entry for part in written for name, entry in part.items()}
                self._writer.commit(pending.step, pending.facts, files)

        self._on_all(pending.step, commit)
        with trainer.watchdog.excused():
            trainer.call("on_checkpoint")
        if trainer.peers.rank == 0:
            self._writer.sweep()

    def close(self) -> None:
        self._writer.close()

    def _check_whole(self, shards: Sequence[Shard]) -> None:
        """Or it would come out only on a resume, when retention has deleted the sound ones."""
        peers = self._trainer.peers
        owned = sum(shard.local.numel() for shard in shards if shard.owner)
        wanted = sum(math.prod(shard.shape) for shard in shards) if peers.rank == 0 else 0
        if peers.sum([owned - wanted])[0]:
            raise Failed(
                f"Saving step {self._trainer.ctx.step} failed: the ranks' Shards don't add up to "
                "whole tensors. Each state_dict() must give the same Shards on every rank."
            )

    def _on_all(self, step: int, work: Callable[[], T]) -> list[T]:
        """Each rank's result. If any rank can't write, all fail."""
        trainer, result, problem = self._trainer, None, None
        try:
            with trainer.watchdog.excused():
                result = work()
        except OSError as error:
            problem = f"{error} (rank {trainer.peers.rank})"
        outcomes: list[tuple[Any, str | None]] = trainer.peers.gather((result, problem))
        if problems := [problem for _, problem in outcomes if problem]:
            trainer.lease.check()
            self._writer.discard(step)
            raise Failed(
                f"Saving step {step} failed: {problems[0]}. Earlier checkpoints are whole; "
                "the same command resumes from the newest."
            )
        return [result for result, _ in outcomes]


def callback_kinds(plan: Plan) -> dict[str, str]:
    """By name, each callback's class: state goes back only to the kind of callback that gave it."""
    return {name: type(callback).__name__ for name, callback in plan.callbacks.items()}


def _box(shard: Shard | None) -> object:
    return shard and (tuple(shard.shape), tuple(shard.offset), shard.local.shape)
