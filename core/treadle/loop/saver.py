"""Takes all ranks through a save together, while training goes on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from treadle.errors import Failed, Refused
from treadle.loop.state import Rank, TrainState
from treadle.loop.weights import shards_of
from treadle.nn import Shard
from treadle.plan.plan import Plan
from treadle.store import rows
from treadle.store.checkpoints.catalog import PARTIAL, WHOLE
from treadle.store.checkpoints.state import flatten
from treadle.store.checkpoints.writing import CheckpointWriter, Files, staged_size

T = TypeVar("T")


@dataclass(frozen=True)
class _Pending:
    step: int
    facts: Mapping[str, Any]
    files: Future[Files]


class Saver:
    def __init__(self, state: TrainState, rank: Rank, on_commit: Callable[[], None]) -> None:
        self._state, self._rank, self._on_commit = state, rank, on_commit
        self._pending: _Pending | None = None
        self._fingerprints = rank.folder.manifest()["fingerprints"]
        peers, path = rank.peers, rank.folder.checkpoints.path
        self._writer = CheckpointWriter(path, peers.rank, rank.lease, peers.fabric.device)
        self.last_step = 0
        """That of the last save that this process began."""

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.files.done()

    def reserve(self) -> None:
        model, optimizer = self._saved_shards(), self._state.plan.optimizer
        parameters = self._state.engine.parameters
        owned = [shard.local for name, shard in model.items() if shard.owner and name in parameters]
        state_bytes = optimizer.state_bytes * sum(tensor.numel() for tensor in owned)
        spare = 1 << 20
        self._writer.reserve(staged_size(model.values()) + int(state_bytes) + spare)

    def _saved_shards(self) -> dict[str, Shard]:
        shards, unsaved = shards_of(self._state.engine), self._state.plan.unsaved
        return {name: shard for name, shard in shards.items() if name not in unsaved}

    def snapshot(self) -> tuple[dict[str, Shard], Any]:
        """The optimizer's and the callbacks' state, as tensors and JSON."""
        state = self._state
        tensors: dict[str, Shard] = {}
        callbacks = {name: hooks.state_dict() for name, hooks in state.plan.callbacks.items()}
        parts = {"optimizer": state.updater.state_dict(), "callbacks": callbacks}
        first = self._rank.is_main
        skeleton = {key: flatten(part, key, tensors, first) for key, part in parts.items()}
        skeleton["callback_kinds"] = callback_kinds(state.plan)
        weights = shards_of(state.engine)
        for key, shard in tensors.items():
            if shard.name != key and _box(shard) != _box(weights.get(shard.name)):
                raise Refused(
                    f"{key}: this Shard isn't laid out like a weight called '{shard.name}', so it "
                    "couldn't be loaded. Make it with ctx.engine.parameters[name].like(tensor)."
                )
        return tensors, skeleton

    def start(self) -> None:
        self.finish()
        state, config = self._state, self._state.plan.config
        model = self._saved_shards()
        facts = {
            "format": WHOLE if state.plan.adapter is None else PARTIAL,
            "parent": state.parent,
            "samples": state.position,
            **state.reading.facts(state.position),
            "tokens": state.tokens,
            "final": state.finished,
            "metrics": dict(state.metrics),
            "owes_validation": state.owes_validation,
            "skips": len(state.skips),
            "layout": str(state.plan.layout),
            "seq_len": state.plan.train.seq_len,
            "optimizer": config.identity["optimizer"],
            "seed": config.run.seed,
            "fingerprints": self._fingerprints,
            "shapes": {name: list(shard.shape) for name, shard in model.items()},
        }
        with self._rank.watchdog.unhurried():
            tensors, skeleton = self.snapshot()
            self._check_whole([*model.values(), *tensors.values()])
            files = self._writer.start(state.step, model, tensors, skeleton)
        self._pending, self.last_step = _Pending(state.step, facts, files), state.step

    def finish(self) -> None:
        """Wait for the save in progress, if there is one, and make it a checkpoint."""
        if (pending := self._pending) is None:
            return
        self._pending, rank = None, self._rank
        written = self._on_all(pending.step, pending.files.result)

        def commit() -> None:
            if rank.is_main:
                for file in (rank.folder.metrics_file, rank.folder.texts_file):
                    rows.sync(file)
                files = {name: entry for part in written for name, entry in part.items()}
                self._writer.commit(pending.step, pending.facts, files)

        self._on_all(pending.step, commit)
        with rank.watchdog.unhurried():
            self._on_commit()
        if rank.is_main:
            self._writer.sweep()

    def close(self) -> None:
        self._writer.close()

    def _check_whole(self, shards: Sequence[Shard]) -> None:
        """Or it would come out only on a resume, when retention has deleted the sound ones."""
        peers = self._rank.peers
        owned = sum(shard.local.numel() for shard in shards if shard.owner)
        wanted = sum(math.prod(shard.shape) for shard in shards) if peers.rank == 0 else 0
        if peers.sum([owned - wanted])[0]:
            raise Failed(
                f"Saving step {self._state.step} failed: the ranks' Shards don't add up to "
                "whole tensors. Each state_dict() must give the same Shards on every rank."
            )

    def _on_all(self, step: int, work: Callable[[], T]) -> list[T]:
        """Each rank's result. If any rank can't write, all fail."""
        rank, result, problem = self._rank, None, None
        try:
            with rank.watchdog.unhurried():
                result = work()
        except OSError as error:
            problem = f"{error} (rank {rank.peers.rank})"
        outcomes: list[tuple[Any, str | None]] = rank.peers.gather((result, problem))
        if problems := [problem for _, problem in outcomes if problem]:
            rank.lease.check()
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
