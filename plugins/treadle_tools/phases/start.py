"""Where a run starts: at nothing, or where the checkpoint in `run.parent` stands."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.errors import Refused
from treadle.redaction import is_url
from treadle.store.checkpoints.catalog import SavedCheckpoint, parent_checkpoint
from treadle.store.folder import RunFolder
from treadle_tools.phases.sources import Place, dealt_out

if TYPE_CHECKING:
    from treadle.plan.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Start:
    """A branch's checkpoints repeat this, so that it outlives the parent."""

    step: int = 0
    tokens: int = 0
    samples: int = 0
    seed: int = 0
    """The parent's `run.seed`."""
    places: tuple[Place, ...] = ()
    began_earlier: bool = False
    """An older Treadle began this branch, and it goes on by that one's rules: its parent's steps
    count at its own batch, and any change to the data starts all sources again."""

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Start:
        return cls(**{**stored, "places": tuple(Place(**place) for place in stored["places"])})


def start_of(plan: Plan) -> Start:
    if plan.run.parent is None or plan.run.inherit != "all":
        return Start()
    folder = RunFolder(plan.config.dir)
    for checkpoint in reversed(folder.checkpoints.list()):
        with contextlib.suppress(Refused):  # It is damaged, and a resume uses the one before.
            stored = checkpoint.manifest.get("start")
            return Start.read(stored) if stored else Start(began_earlier=True)
    if original := plan.config.tree["callbacks"].get("replay", {}).get("original"):
        folder = RunFolder(Path(original))
    try:
        if folder.exists() and "branching" not in folder.manifest():
            return Start(began_earlier=True)
        return _at(parent_of(plan))
    except Refused:
        return Start()  # Preflight says what is wrong with the folder or the parent.


def parent_of(plan: Plan) -> SavedCheckpoint:
    """The checkpoint in `run.parent`. A remote one has its tensors only once data is prepared."""
    assert plan.run.parent is not None
    if is_url(plan.run.parent) and plan.prepared is None:
        from treadle_tools.recovery.copies import fetch_parent

        return fetch_parent(plan.run.parent, plan.config.cache, whole=False)
    return parent_checkpoint(plan.run.parent, plan.config.cache)


def _at(parent: SavedCheckpoint) -> Start:
    facts = parent.manifest
    places = [Place(**place) for place in facts["places"]] if "places" in facts else _places(parent)
    return Start(
        step=parent.step,
        tokens=facts["tokens"],
        samples=facts["samples"],
        seed=facts["seed"],
        places=tuple(places),
    )


def _places(parent: SavedCheckpoint) -> list[Place]:
    """An older checkpoint has only its place in the whole data. Its run folder knows the mix."""
    facts, folder = parent.manifest, RunFolder(parent.path.parent.parent)
    seq_len = facts.get("seq_len") or facts["tokens"] // facts["samples"]
    places = [Place("", facts["fingerprints"]["data"], facts["seed"], seq_len, facts["samples"])]
    with contextlib.suppress(Refused):
        if (prepared := folder.prepared()) and "sources" in folder.config().tree["data"]:
            return dealt_out(places, folder.config().build("data"), prepared)
    return places
