"""Whether the checkpoint in `run.parent` can start this run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from treadle.contracts.component import Finding
from treadle.contracts.tokenizer import Codec
from treadle.redaction import is_url
from treadle.store.checkpoints.catalog import (
    Checkpoints,
    Damaged,
    SavedCheckpoint,
    parent_checkpoint,
)
from treadle.store.folder import RunFolder
from treadle_tools.keys import flatten, is_operational, is_under
from treadle_tools.phases.reading import Reading
from treadle_tools.preflight import rates
from treadle_tools.provenance.manifest import READING
from treadle_tools.recovery.copies import fetch_parent

if TYPE_CHECKING:
    from treadle.plan.plan import Plan


def fits(plan: Plan) -> Iterator[Finding]:
    if plan.run.parent is None:
        return
    from treadle.loop import origin

    if own := Checkpoints(plan.config.dir / "checkpoints").list():
        with contextlib.suppress(Damaged):  # A resume falls back on an earlier checkpoint.
            if plan.codec is not None and own[-1].is_partial:
                origin.require_base(plan, own[-1])
            elif plan.keeps_start:
                origin.pinned_parent(plan, own[-1].manifest.get("parent"))
        return
    if is_url(plan.run.parent):  # Its tensors are fetched along with the data, and not to check.
        parent = fetch_parent(plan.run.parent, plan.config.cache, whole=plan.prepared is not None)
    else:
        parent = parent_checkpoint(plan.run.parent)
    if plan.run.inherit == "all" and plan.steps is not None:
        if plan.steps <= parent.step:
            yield _too_short(plan, parent)
        else:
            yield from rates.jump(plan, parent)
            yield from _places(plan)
    if (codec := plan.known_codec) is None:
        return  # The vocabulary is unknown until the data is prepared.
    if parent.manifest["fingerprints"]["tokenizer"] != codec.fingerprint():
        if not _was_read_earlier(plan, parent, codec):
            message = (
                "that run used another tokenizer. Settings come from this recipe and command, so "
                "repeat the parent's for `tokenizer`. `treadle show RUN` ends with its overrides."
            )
            yield Finding("error", "run.parent", message)
            return
        message = "an older Treadle read its tokenizer. The ids mean the same, but text may be cut "
        yield Finding("warning", "run.parent", f"{message}differently now.")
    saved = parent.manifest["shapes"]
    if parent.is_partial:
        theirs = origin.plan_of_parent(plan.replace(codec=codec), parent)
        origin.require_base(theirs, parent)
        saved = {name: list(p.shape) for name, p in theirs.base_network.named_parameters()}
    for name, parameter in plan.base_network.named_parameters():
        if saved.get(name) != list(parameter.shape):
            message = f"{name} is {saved.get(name, 'absent')} there, {list(parameter.shape)} here."
            if changes := _changes(plan, parent, "model", "train.seq_len"):
                message += f" It had {changes}."
            message += " Use that run's recipe and model settings, with this run's data."
            yield Finding("error", "run.parent", f"that run has another model: {message}")
            return
    if changes := _changes(plan, parent, "model"):
        message = f"its weights were trained with {changes}, and may not suit other values."
        yield Finding("warning", "run.parent", message)


def _too_short(plan: Plan, parent: SavedCheckpoint) -> Finding:
    if plan.train.tokens is not None and not plan.start.began_earlier:
        tokens = parent.manifest["tokens"]
        message = f"the run goes on from its parent's {tokens:,} tokens, so it must be longer."
        return Finding("error", "train.tokens", message, f"train.tokens={2 * tokens}")
    message = f"the run goes on from its parent's step {parent.step}, so it must be longer."
    return Finding("error", "train.steps", message, f"train.steps={2 * parent.step}")


def _places(plan: Plan) -> Iterator[Finding]:
    """Say which sources don't simply go on."""
    if plan.prepared is None or not plan.start.step:
        return
    reading = Reading(plan)
    begun = {name: place for name, place in reading.inherited.items() if place.position}
    new = [name for name in reading.lengths if name not in reading.inherited]
    if new:
        message = f"{_named(new)} isn't the parent's, and is read from its beginning."
        yield Finding("note", "run.parent", message)
    if recut := [name for name in begun if reading.places[name].seq_len != begun[name].seq_len]:
        message = (
            f"{_named(recut)} is cut and shuffled anew for another seq_len, so text that the "
            "parent saw may come again."
        )
        yield Finding("warning", "run.parent", message)
    if begun and plan.start.seed != plan.run.seed:
        message = "it shuffles the data anew, so samples that the parent saw may come again."
        yield Finding("warning", "run.seed", message, f"run.seed={plan.start.seed}")


def _named(sources: Sequence[str]) -> str:
    if sources == [""]:
        return "the data"
    more = f" and {len(sources) - 5} more" if len(sources) > 5 else ""
    return f"the data of {', '.join(map(repr, sources[:5]))}{more}"


def _was_read_earlier(plan: Plan, parent: SavedCheckpoint, codec: Codec) -> bool:
    """Whether the parent had the same settings and vocabulary, before a correction to a reader."""
    folder = RunFolder(parent.path.parent.parent)
    if not folder.exists() or folder.manifest().get("reading", 1) >= READING:
        return False
    if folder.config().tree["tokenizer"] != plan.config.tree["tokenizer"]:
        return False
    theirs = plan.tokenizer.load(folder.tokenizer).vocabulary()
    return theirs is not None and theirs == codec.vocabulary()


def _changes(plan: Plan, parent: SavedCheckpoint, *prefixes: str) -> str:
    """The parent's values for the keys that differ, if its checkpoint still lies in its run."""
    folder, tree = RunFolder(parent.path.parent.parent), plan.config.tree
    if not folder.exists():
        return ""
    ours = flatten(tree)
    return ", ".join(
        f"{key}={'null' if value is None else value}"
        for key, value in flatten(folder.config().tree).items()
        if is_under(key, prefixes)
        and ours.get(key, value) != value
        and not is_under(key, ("model.adapter", "model.freeze"))
        and not is_operational(tree, key)
    )
