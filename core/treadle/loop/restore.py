"""Puts a trainer where its run stands: its newest sound checkpoint, its parent's, or the start."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from treadle.console import log
from treadle.errors import Refused
from treadle.loop import weights
from treadle.loop.saver import callback_kinds
from treadle.store import rows
from treadle.store.checkpoints.catalog import Damaged, SavedCheckpoint, parent_checkpoint
from treadle.store.checkpoints.reading import SavedState, TensorFiles

if TYPE_CHECKING:
    from treadle.loop.trainer import Trainer


def restore(trainer: Trainer) -> bool:
    """Load everything, and say whether the run resumed from a checkpoint of its own."""
    plan, ctx = trainer.plan, trainer.ctx
    if ctx.is_main:
        # First, so that a replaced process can't complete a save after the list is made.
        trainer.lease.check()
        trainer.folder.checkpoints.sweep(".unfinished-*")
        trainer.folder.checkpoints.sweep()
    own = _newest_sound(trainer)
    if own is not None:
        ctx.say(f"Resuming from step {own.step}.")
        _load(trainer, own, as_parent=False)
        ctx.finished = own.manifest["final"]
    elif plan.run.parent is not None:
        parent = trainer.peers.gather(parent_checkpoint(plan.run.parent))[0]
        if problem := _problem_with(trainer, parent):
            raise Refused(f"run.parent: {problem}")
        ctx.say(f"Starting from {parent.path}.")
        _load(trainer, parent, as_parent=True)
    else:
        if trainer.folder.metrics_file.exists():
            ctx.say("No checkpoint had been saved, so this run starts again from step 0.")
        assert plan.codec is not None
        given = plan.model.starting_weights(plan.network, plan.codec)
        weights.fill(trainer.engine, plan.network, plan.run.seed, given)
    trainer.peers.gather(None)
    if ctx.is_main:
        _rewind(trainer, own.step if own else -1)
    return own is not None


def _newest_sound(trainer: Trainer) -> SavedCheckpoint | None:
    catalog = trainer.folder.checkpoints
    found = trainer.peers.gather(catalog.list())[0]
    problems: list[str] = []
    for checkpoint in reversed(found):
        problem = _problem_with(trainer, checkpoint)
        if problem is None and not checkpoint.weights_only:
            for earlier in problems if trainer.ctx.is_main else ():
                log.warning(f"{earlier} Using the checkpoint before it.")
            return checkpoint
        problems.append(problem or f"{checkpoint.path} holds only weights.")
    if problems:
        raise Refused(
            "No checkpoint is sound, so the run can't resume:\n  " + "\n  ".join(problems) + "\n"
            f"Restore one from a backup, or to start over, move {catalog.path} away."
        )
    return None


def _problem_with(trainer: Trainer, checkpoint: SavedCheckpoint) -> str | None:
    """The ranks divide the reading between them."""
    problem = None
    try:
        checkpoint.verify(trainer.peers.rank, trainer.peers.size)
    except Damaged as error:
        problem = str(error)
    return next(filter(None, trainer.peers.gather(problem)), None)


def _load(trainer: Trainer, checkpoint: SavedCheckpoint, as_parent: bool) -> None:
    ctx, facts, shards = trainer.ctx, checkpoint.manifest, weights.shards_of(trainer.engine)
    files = TensorFiles(checkpoint, "model-")
    # Tables that follow from the settings, as rotary ones do, must follow the child's settings.
    network = trainer.plan.network
    derived = trainer.engine.buffers.keys() - network.state_dict().keys() if as_parent else set()
    for name, shard in shards.items():
        if name in derived:
            like = network.named_tensors()[name]
            whole = weights.initial_tensor(network, name, like, trainer.plan.run.seed)
            shard.local.copy_(shard.cut(whole))
        else:
            shard.local.copy_(files.like(name, shard))
    trainer.engine.weights_changed()
    ctx.step, ctx.tokens = checkpoint.step, facts["tokens"]
    if facts["fingerprints"]["data"] == trainer.fingerprints["data"]:
        seq_len = trainer.plan.train.seq_len
        trainer.position = facts["samples"] * facts.get("seq_len", seq_len) // seq_len
    else:
        ctx.say("The data isn't the parent's, so it is read from its beginning.")
    if checkpoint.weights_only or facts["optimizer"] != trainer.plan.config.identity["optimizer"]:
        ctx.say("The parent has no state for this optimizer, which therefore starts afresh.")
        return
    saved = SavedState(checkpoint, shards)
    trainer.updater.load_state_dict(saved.load(saved.stored["optimizer"]))
    for name, kind in () if as_parent else callback_kinds(trainer.plan).items():
        if not (stored := saved.stored["callbacks"].get(name)):
            continue
        if (was := saved.stored["callback_kinds"][name]) == kind:
            trainer.plan.callbacks[name].load_state_dict(saved.load(stored))
        else:
            ctx.say(f"callbacks.{name} has changed from {was} to {kind}, so it starts afresh.")


def _rewind(trainer: Trainer, step: int) -> None:
    """Clear away what lies past `step`. Unusable checkpoints are set aside, not deleted."""
    folder, guard = trainer.folder, trainer.lease.check
    for checkpoint in folder.checkpoints.list():
        if checkpoint.step > step:
            names = (f"unusable-{checkpoint.path.name}-{n}" for n in itertools.count(1))
            aside = next(p for p in map(checkpoint.path.with_name, names) if not p.exists())
            guard()
            checkpoint.path.rename(aside)
            log.info(f"Moved {checkpoint.path.name} aside, to {aside}.")
    for file in (folder.metrics_file, folder.texts_file):
        guard()
        rows.rewind(file, step, guard)
