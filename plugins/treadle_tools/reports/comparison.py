"""How two runs or recipes differ, by whether that changes results."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from treadle.config.identity import OPERATIONAL_SLOTS
from treadle.config.resolved import Config
from treadle.errors import Refused
from treadle.store.folder import RunFolder
from treadle_tools.keys import flatten, is_under, operational_keys

Kind = Literal["results", "environment", "operational"]

ABSENT = "(none)"
_ATTEMPT_FACTS = ("platform", "layout", "micro_batch", "precision", "compile", "threads")


@dataclass(frozen=True)
class Side:
    settings: dict[str, Any]
    identity: dict[str, Any]
    operational: list[str]
    """For a run, as its manifest has them, so that no plugin need be loaded to tell."""
    fingerprints: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, name: str, overrides: Sequence[str] = ()) -> Side:
        """A run folder, of which nothing is executed, or a recipe."""
        folder = RunFolder(Path(name).absolute())
        if not folder.exists():
            if folder.path.is_dir() and ("/" in name or (folder.path / "config.yaml").exists()):
                raise Refused(f"{name} is not a run folder. `treadle runs` lists them.")
            if os.sep in name and not (name.endswith(".py") or folder.path.exists()):
                raise Refused(f"There is no run or recipe at {name}. `treadle runs` lists runs.")
            config = Config.resolve(name, overrides)
            return cls(_settings(config), config.identity, operational_keys(config.tree))
        if overrides:
            raise Refused(
                f"{name} is a run, which is compared as it is. Overrides go with recipes."
            )
        manifest = folder.manifest()
        try:
            return cls(
                settings=_settings(folder.config()),
                identity=dict(manifest["identity"]),
                operational=list(map(str, manifest.get("operational", ()))),
                fingerprints=dict(manifest["fingerprints"]),
                environment=_environment(manifest),
            )
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise Refused(f"{name} is damaged: {type(error).__name__}: {error}") from None


def _settings(config: Config) -> dict[str, Any]:
    settings = flatten(config.tree, config.source.portable_paths)
    return {key: value for key, value in settings.items() if key not in ("run.dir", "run.root")}


def _environment(manifest: dict[str, Any]) -> dict[str, Any]:
    last = (manifest.get("attempts") or [manifest])[-1]
    git = next((a["git"] for a in reversed(manifest.get("attempts", ())) if "git" in a), None)
    git = dict(git or manifest.get("git") or {})
    if diff := git.pop("diff", None):
        digest = hashlib.sha256(diff.encode(errors="replace")).hexdigest()[:8]
        git["diff"] = f"{len(diff.splitlines())} lines ({digest})"
    facts = {name: last[name] for name in ("versions", "code", "hardware") if name in last}
    facts |= {"git": git} if git else {}
    return flatten(facts) | {k: last[k] for k in _ATTEMPT_FACTS if k in last}


def compare(a: Side, b: Side) -> dict[Kind, dict[str, tuple[Any, Any]]]:
    found: dict[Kind, dict[str, tuple[Any, Any]]] = {}
    found |= {"results": {}, "environment": {}, "operational": {}}
    settings = dict(_unequal(a.settings, b.settings))
    operational = {*OPERATIONAL_SLOTS, *a.operational, *b.operational}
    for key, pair in settings.items():
        # What only comes with a swapped component says nothing that the swap doesn't.
        is_implied = ABSENT in pair and is_under(key.rpartition(".")[0], settings)
        if not is_implied or key in a.identity or key in b.identity:
            found["operational" if is_under(key, operational) else "results"][key] = pair
    if a.fingerprints and b.fingerprints:
        for key, pair in _unequal(a.fingerprints, b.fingerprints):
            found["results"][f"fingerprints.{key}"] = pair
    if a.environment and b.environment:
        found["environment"] |= _unequal(a.environment, b.environment)
    return found


def _unequal(a: dict[str, Any], b: dict[str, Any]) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for key in dict.fromkeys([*a, *b]):
        if (pair := (a.get(key, ABSENT), b.get(key, ABSENT)))[0] != pair[1]:
            yield key, pair
