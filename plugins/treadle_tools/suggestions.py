"""What was probably meant by a key that doesn't exist."""

import difflib
import inspect
from typing import Any

from treadle.config import registry
from treadle.config.schema import signature_of
from treadle.config.tree import SLOTS, Node, plain, target_of
from treadle.errors import Refused, did_you_mean
from treadle_tools.other_tools_keys import translate

__all__ = ["section_for", "translate", "unknown_section", "unknown_setting"]


def unknown_section(key: str) -> Refused:
    word, _, rest = key.partition(".")
    hint = section_for(word) or translate(key)
    is_misspelt = any(f" {near}.{rest}." in hint for near in difflib.get_close_matches(word, SLOTS))
    if is_misspelt or not hint:
        hint = did_you_mean(word, SLOTS)
    return Refused(f"{key}: no such key. {hint}")


def unknown_setting(key: str, target: Any, node: Node, whole_key: str | None = None) -> Refused:
    """`node` configures `target`, which lacks the last part of `key`. `whole_key` may go on."""
    above, _, name = key.rpartition(".")
    if name in inspect.get_annotations(target) and "__dataclass_fields__" not in vars(target):
        hint = "To make its fields settings, put @dataclass(kw_only=True) above the class."
    else:
        known = signature_of(target).settings
        hint = _in_a_part(above, name, target, node) or translate(whole_key or key)
        hint = hint or (did_you_mean(name, known) if known else "It has none.")
        hint += _in_other_plugins(above, name)
    return Refused(f"{key}: {target.__name__} has no setting '{name}'. {hint}")


def _in_other_plugins(slot: str, name: str) -> str:
    """For a setting that needs another plugin in its slot. Other packages' aren't imported."""
    if slot not in SLOTS or not (kind := SLOTS[slot].kind):
        return ""
    having = [
        f"{slot}={registry.shortest_name(plugin)}"
        for plugin in registry.plugins(kind)
        if plugin.is_built_in and name in signature_of(plugin.load()).settings
    ]
    return f" '{name}' belongs to {' or '.join(having)}." if having else ""


def _in_a_part(above: str, name: str, target: Any, node: Node) -> str:
    """For a component that holds others by name, as a blend does its sources."""
    for setting, declared in signature_of(target).settings.items():
        if not ((inner := declared.type.value) and inner.kind):
            continue
        parts = node.get(setting) or {}
        targets = {part: target_of(child, inner) for part, child in parts.items()}
        having = [part for part, own in targets.items() if own and signature_of(own).accepts(name)]
        if having or not parts:
            names = f", where NAME is {' or '.join(having)}" if having else ""
            return f"Each of its {setting} has its own: {above}.{setting}.NAME.{name}{names}."
    return ""


def section_for(word: str) -> str:
    """For a key that begins with no section's name."""
    for section in ("train", "run"):
        record = SLOTS[section].record
        if record and word in signature_of(record).settings:
            return f"Did you mean '{section}.{word}'?"
    for slot, expected in SLOTS.items():
        if expected.kind:
            default = plain(registry.default_for(slot, {}), expected, None, slot)
            if (target := target_of(default, expected)) and signature_of(target).accepts(word):
                return f"Did you mean '{slot}.{word}'?"
    return ""
