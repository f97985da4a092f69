"""Puts training where its run stands: its newest sound checkpoint, its parent's, or the start."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from treadle.console import log
from treadle.errors import Refused
from treadle.loop import origin, weights
from treadle.loop.saver import callback_kinds
from treadle.loop.state import Rank, TrainState
from treadle.store import rows, skips
from treadle.store.checkpoints.catalog import Damaged, SavedCheckpoint, parent_checkpoint
from treadle.store.checkpoints.reading import SavedState, TensorFiles, read_places


def restore(state: TrainState, rank: Rank) -> bool:
    """Load everything, and say whether the run resumed from a checkpoint of its own."""
    folder, parent = rank.folder, state.plan.run.parent
    if rank.is_main:
        # First, so that a replaced process can't complete a save after the list is made.
        rank.lease.check()
        folder.checkpoints.sweep(".unfinished-*")
        folder.checkpoints.sweep()
    found, state.skips = rank.peers.from_main((folder.checkpoints.list(), skips.read(folder.path)))
    undone = rank.peers.from_main([c for c in found if _is_undone(c, state.skips)])
    own = _newest_sound(rank, [checkpoint for checkpoint in found if checkpoint not in undone])
    if own is not None:
        rank.say(f"Resuming from step {own.step}.")
        _resume(state, rank, own)
    elif parent is not None:
        _branch(
            state, rank, rank.peers.from_main(parent_checkpoint(parent, state.plan.config.cache))
        )
    else:
        if folder.metrics_file.exists():
            rank.say("No checkpoint had been saved, so this run starts again from step 0.")
        _fill(state, rank, None)
    rank.peers.barrier()
    if rank.is_main:
        _rewind(state, rank, own, undone)
    return own is not None


def _is_undone(checkpoint: SavedCheckpoint, decided: Sequence[skips.Skip]) -> bool:
    """Whether it was trained on samples that the run has since decided to skip."""
    if not decided:
        return False
    try:
        facts = checkpoint.manifest
    except Damaged:
        return False
    return any(skip.start < facts["samples"] for skip in decided[facts.get("skips", 0) :])


def _newest_sound(rank: Rank, found: Sequence[SavedCheckpoint]) -> SavedCheckpoint | None:
    problems: list[str] = []
    for checkpoint in reversed(found):
        problem = _problem_with(rank, checkpoint)
        if problem is None and not checkpoint.weights_only:
            if rank.is_main:
                for earlier in problems:
                    log.warning(f"{earlier} Using the checkpoint before it.")
            return checkpoint
        problems.append(problem or f"{checkpoint.path} holds only weights.")
    if problems:
        raise Refused(
            "No checkpoint is sound, so the run can't resume:\n  " + "\n  ".join(problems) + "\n"
            f"Restore one from a backup, or to start over, move {rank.folder.checkpoints.path} "
            "away."
        )
    return None


def _problem_with(rank: Rank, checkpoint: SavedCheckpoint) -> str | None:
    """The ranks divide the reading between them, and tell each other what the files hold."""
    peers, problem, places = rank.peers, None, {}
    try:
        checkpoint.verify(peers.rank, peers.size)
        places = read_places(
            checkpoint, list(checkpoint.manifest["files"])[peers.rank :: peers.size]
        )
    except Damaged as error:
        problem = str(error)
    outcomes = peers.gather((problem, places))
    for _, theirs in outcomes:
        checkpoint.places.update(theirs)
    return next((problem for problem, _ in outcomes if problem), None)


def _resume(state: TrainState, rank: Rank, checkpoint: SavedCheckpoint) -> None:
    facts = checkpoint.manifest
    _load_weights(state, rank, checkpoint, afresh=set())
    state.step, state.tokens, state.position = checkpoint.step, facts["tokens"], facts["samples"]
    state.finished, state.parent = facts["final"], facts.get("parent")
    if facts.get("owes_validation"):
        state.owes_validation, state.metrics = True, dict(facts["metrics"])
    saved = SavedState(checkpoint, weights.shards_of(state.engine))
    state.updater.load_state_dict(saved.load(saved.stored["optimizer"]))
    for name, kind in callback_kinds(state.plan).items():
        if not (stored := saved.stored["callbacks"].get(name)):
            continue
        if (was := saved.stored["callback_kinds"][name]) == kind:
            state.plan.callbacks[name].load_state_dict(saved.load(stored))
        else:
            rank.say(f"callbacks.{name} has changed from {was} to {kind}, so it starts afresh.")


def _branch(state: TrainState, rank: Rank, parent: SavedCheckpoint) -> None:
    """Start from another run's checkpoint, with as much of it as `run.inherit` says."""
    if problem := _problem_with(rank, parent):
        raise Refused(f"run.parent: {problem}")
    plan, facts = state.plan, parent.manifest
    state.parent = origin.pin(parent)
    if plan.run.inherit == "weights":
        rank.say(f"Starting from the weights of {parent.path}.")
        _fill(state, rank, parent)
        return
    rank.say(f"Starting from {parent.path}.")
    if parent.is_partial or plan.adapter is not None:
        _fill(state, rank, parent)
    else:
        _load_weights(state, rank, parent, afresh=origin.derived_tensors(plan))
    state.step, state.tokens = parent.step, facts["tokens"]
    if not plan.start.began_earlier:
        if plan.start.step != parent.step:
            raise Refused("run.parent: it saved again just as this run began. Repeat the command.")
        state.position = plan.start.samples
    elif facts["fingerprints"]["data"] == rank.folder.manifest()["fingerprints"]["data"]:
        seq_len = plan.train.seq_len
        state.position = facts["samples"] * facts.get("seq_len", seq_len) // seq_len
    else:
        rank.say("The data isn't the parent's, so it is read from its beginning.")
    has_state = not parent.weights_only and origin.trains_alike(plan, parent)
    if not has_state or facts["optimizer"] != plan.config.identity["optimizer"]:
        rank.say("The parent has no state for this optimizer, which therefore starts afresh.")
        return
    saved = SavedState(parent, weights.shards_of(state.engine))
    state.updater.load_state_dict(saved.load(saved.stored["optimizer"]))


def _fill(state: TrainState, rank: Rank, parent: SavedCheckpoint | None) -> None:
    plan = state.plan
    given = origin.starting_weights(plan, parent)
    weights.fill(state.engine, plan.network, plan.run.seed, given, rank.peers)


def _load_weights(
    state: TrainState, rank: Rank, checkpoint: SavedCheckpoint, afresh: set[str]
) -> None:
    """Each rank reads only its own pieces. Those named in `afresh` are initialized instead."""
    plan, files = state.plan, TensorFiles(checkpoint, "model-")
    frozen = origin.frozen_weights(plan, checkpoint) if checkpoint.is_partial else None
    unsaved = {}
    for name, shard in weights.shards_of(state.engine).items():
        if name in afresh or (frozen and name in plan.unsaved):
            unsaved[name] = shard
        else:
            shard.local.copy_(files.like(name, shard))
    wholes = weights.starting_tensors(unsaved, plan.network, plan.run.seed, frozen, rank.peers)
    for name, whole in wholes:
        unsaved[name].local.copy_(unsaved[name].cut(whole))
    state.engine.weights_changed()


def _rewind(
    state: TrainState, rank: Rank, own: SavedCheckpoint | None, undone: Sequence[SavedCheckpoint]
) -> None:
    """Clear away what lies past `own`. Unusable checkpoints are set aside, not deleted."""
    folder, guard, step = rank.folder, rank.lease.check, own.step if own else -1
    for checkpoint in folder.checkpoints.list():
        if checkpoint.step <= step:
            continue
        guard()
        if own and checkpoint in undone:
            checkpoint.delete()
            continue
        names = (f"unusable-{checkpoint.path.name}-{n}" for n in itertools.count(1))
        aside = next(path for path in map(checkpoint.path.with_name, names) if not path.exists())
        checkpoint.path.rename(aside)
        log.info(f"Moved {checkpoint.path.name} aside, to {aside}.")
    guard()
    rows.rewind(folder.metrics_file, step - 1 if state.owes_validation else step, guard)
    guard()
    rows.rewind(folder.texts_file, step, guard)
