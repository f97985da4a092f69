"""What makes a run this run and no other: its settings that differ from their defaults.

Leaving defaults out keeps the identity when an upgrade adds a setting.
"""

import contextlib
import glob
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.config.build import default_entry
from treadle.config.schema import Type, signature_of
from treadle.config.tree import PLUGIN, SLOTS, TARGET, Node, WasRelative, target_of, walk
from treadle.contracts.component import Mark
from treadle.redaction import without_secrets

OPERATIONAL_SLOTS = ("strategy", "launcher", "callbacks")


def identity(tree: Node, portable_paths: Mapping[str, str]) -> dict[str, Any]:
    """By dotted key, the settings of a canonical tree that can change results."""

    def portable(value: Any) -> Any:
        if isinstance(value, list):
            return [portable(item) for item in value]
        return portable_paths.get(value, value) if isinstance(value, str) else value

    return {
        key: portable(value)
        for slot, expected in SLOTS.items()
        if slot not in OPERATIONAL_SLOTS
        for key, value in _entries(tree[slot], expected, slot)
    }


def _entries(value: Any, expected: Type, key: str) -> Iterator[tuple[str, Any]]:
    if target := target_of(value, expected):
        for name, child in value.items():
            child_type = signature_of(target).type_of(name)
            if name in (PLUGIN, TARGET):
                yield key, child
            elif not child_type.marked(Mark.OPERATIONAL) and default_entry(target, name, key) != {
                name: child
            }:
                yield from _entries(child, child_type, f"{key}.{name}")
    elif isinstance(value, dict) and value:
        if expected.value and expected.value.kind == "filter":
            yield key, list(value)  # Their order counts.
        for name, child in value.items():
            yield from _entries(child, expected.value or Type(), f"{key}.{name}")
    elif isinstance(value, list) and any(isinstance(child, dict) for child in value):
        for index, child in enumerate(value):
            yield from _entries(child, expected.item or Type(), f"{key}.{index}")
    else:
        yield key, value


def digest(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def folder(stem: Path, as_given: Mapping[str, Any]) -> str:
    """`stem` and the hash of settings that may hold secrets, which don't count.

    In the first release they did, so a run that it began has another hash, and is looked for.
    """
    settings = without_secrets_in(as_given)
    own = f"{stem}{digest(settings)}"
    if settings == as_given or Path(own).exists():
        return own
    others = sorted(stem.parent.glob(glob.escape(stem.name) + "?" * 8))
    for other in (Path(f"{stem}{digest(as_given)}"), *others):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads((other / "manifest.json").read_bytes())["identity"]
            if not differences(stored, settings):
                return str(other)
    return own


def without_secrets_in(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: without_secrets_in(child) for key, child in value.items()}
    if isinstance(value, list):
        return [without_secrets_in(child) for child in value]
    return without_secrets(value) if isinstance(value, str) else value


def portable_paths(tree: Node, anchor: Path) -> dict[str, str]:
    """The paths in `tree` that would move with the checkout around `anchor`, relative to it."""
    checkout = next((p for p in (anchor, *anchor.parents) if (p / ".git").exists()), anchor)
    return {
        str(value): os.path.relpath(value, anchor)
        for value in walk(tree)
        if isinstance(value, WasRelative)
        or (isinstance(value, str) and value.startswith(f"{checkout}{os.sep}"))
    }


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """One line for each key in which two identities differ."""
    old, new = without_secrets_in(old), without_secrets_in(new)

    def shown(settings: Mapping[str, Any], key: str) -> str:
        return json.dumps(settings[key], ensure_ascii=False) if key in settings else "the default"

    keys = [key for key in sorted({*old, *new}) if shown(old, key) != shown(new, key)]
    return [f"{key}: {shown(old, key)} there, {shown(new, key)} here" for key in keys]
