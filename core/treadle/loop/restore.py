"""Puts a trainer where its run stands: at its newest sound checkpoint, its parent's, or the start."""

from __future__ import annotations

import shutil
import time
from typing import TYPE_CHECKING

from treadle.checkpoints.catalog import Damaged, SavedCheckpoint, parent_checkpoint
from treadle.checkpoints.reading import SavedState, TensorFiles
from treadle.console import log
from treadle.errors import Refused
from treadle.loop import weights
from treadle.runs import rows

if TYPE_CHECKING:
    from treadle.loop.trainer import Trainer


def restore(trainer: Trainer) -> bool:
    """Load everything, and say whether the run resumed from a checkpoint of its own."""
    plan, ctx = trainer.plan, trainer.ctx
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
    found = trainer.peers.gather(trainer.folder.checkpoints.list())[0]
    problems = []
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
            f"Restore one from a backup, or move {trainer.folder.checkpoints.path} away to start over."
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
    for name, shard in shards.items():
        shard.local.copy_(files.like(name, shard))
    trainer.engine.weights_changed()
    ctx.step, ctx.tokens = checkpoint.step, facts["tokens"]
    if facts["fingerprints"]["data"] == trainer.fingerprints["data"]:
        trainer.position = facts["samples"]
    else:
        ctx.say("The data isn't the parent's, so it is read from its beginning.")
    if checkpoint.weights_only or facts["optimizer"] != trainer.plan.config.identity["optimizer"]:
        ctx.say("The parent has no state for this optimizer, which therefore starts afresh.")
        return
    saved = SavedState(checkpoint, shards)
    trainer.updater.load_state_dict(saved.load(saved.stored["optimizer"]))
    for name, callback in trainer.plan.callbacks.items():
        if not as_parent and (stored := saved.stored["callbacks"].get(name)):
            callback.load_state_dict(saved.load(stored))


def _rewind(trainer: Trainer, step: int) -> None:
    """Clear away what lies past `step`. Unusable checkpoints are set aside, not deleted."""
    trainer.lease.check()
    folder = trainer.folder
    for file in (folder.metrics_file, folder.texts_file):
        rows.rewind(file, step)
    for checkpoint in folder.checkpoints.list():
        if checkpoint.step > step:
            name = f"unusable-{checkpoint.path.name}-{int(time.time())}"
            checkpoint.path.rename(checkpoint.path.with_name(name))
    for pattern in (".unfinished-*", ".deleted-*"):
        for leftover in folder.checkpoints.path.glob(pattern):
            shutil.rmtree(leftover, ignore_errors=True)
