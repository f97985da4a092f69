"""The tree of plain values that a config is, and how a recipe's objects become one.

A node is a dict of settings with either `_plugin_: package:name` or `_target_: import.path`.
"""

import dataclasses
import enum
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from treadle.config import registry, sources
from treadle.config.moved import stored_path
from treadle.config.schema import CONTRACTS, Type, signature_of
from treadle.config.settings import Run, Train
from treadle.contracts.callback import Callback
from treadle.contracts.component import Component, Mark
from treadle.errors import Refused
from treadle.redaction import is_url

Node: TypeAlias = dict[str, Any]

PLUGIN, TARGET = "_plugin_", "_target_"
ORIGIN = "__treadle_origin__"
"""The attribute in which `conf` notes the folder of the file that called it."""
UNCALLED = "__treadle_target__"
"""The attribute by which a `conf(X)` that lacks its second brackets is recognised."""

# The model comes first, because the defaults for other slots depend on it.
SLOTS: dict[str, Type] = {
    "model": Type(CONTRACTS["model"]),
    "data": Type(CONTRACTS["dataset"]),
    **{
        slot: Type(CONTRACTS[slot])
        for slot in ("tokenizer", "objective", "optimizer", "schedule", "strategy", "launcher")
    },
    "callbacks": Type(dict[str, Callback]),
    "train": Type(Train),
    "run": Type(Run),
}


class WasRelative(str):
    """An absolute path that the user wrote as a relative one."""


def is_node(value: object) -> bool:
    return isinstance(value, dict) and (PLUGIN in value or TARGET in value)


def target_of(value: Any, expected: Type) -> Callable[..., Any] | None:
    """What takes the entries of `value` as settings, if it is a node or a record."""
    if not isinstance(value, dict):
        return None
    if PLUGIN in value:
        return plugin_in(value, expected).load()  # type: ignore[no-any-return]
    return sources.locate(value[TARGET]) if TARGET in value else expected.record


def plugin_in(node: Node, expected: Type) -> registry.Plugin:
    if expected.kind is None:
        raise Refused(f"The plugin {node[PLUGIN]} is given where no plugin is expected.")
    return registry.find(expected.kind, node[PLUGIN])


def settings_in(node: Node) -> Node:
    return {name: value for name, value in node.items() if name not in (PLUGIN, TARGET)}


def walk(value: Any) -> Iterator[Any]:
    """`value` and everything inside it."""
    yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from walk(child)


def plain(value: Any, expected: Type, folder: Path | None, key: str) -> Any:
    """`value` as a tree, with paths made absolute from `folder`, if one is given."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, PurePath):
        value = str(value)
    if isinstance(value, str):
        if expected.kind:
            return {PLUGIN: value}
        if is_url(value) and _takes_only_paths(expected):
            raise Refused(f"{key}: {value} is a URL, and this must be a local path.")
        return _absolute(value, expected, folder) if folder else value
    if value is None or type(value) in (bool, int, float):
        return value
    if dataclasses.is_dataclass(value):
        return _from_dataclass(value, expected, folder, key)
    if isinstance(value, Mapping):
        return _from_mapping(dict(value), expected, folder, key)
    if isinstance(value, list | tuple | set | frozenset | range):
        items = sorted(value) if isinstance(value, set | frozenset) else value
        item_type = expected.item or Type()
        return [plain(item, item_type, folder, f"{key}.{i}") for i, item in enumerate(items)]
    if isinstance(value, type) and issubclass(value, Component) and expected.kind:
        return _from_mapping({TARGET: import_path(value)}, expected, folder, key)
    if name := getattr(value, UNCALLED, None):
        raise Refused(f"{key}: conf({name}) needs its settings, if only none: conf({name})().")
    if hasattr(value, "__array__"):
        return plain(value.tolist(), expected, folder, key)
    if hasattr(value, "__qualname__"):  # The string below is in users' hashes: never change it.
        return {TARGET: "treadle.config.sources.locate", "path": import_path(value)}
    name = type(value).__name__
    raise Refused(f"{key}: a {name} can't be recorded in a config. Write conf({name})(...).")


def import_path(target: Any) -> str:
    module = sys.modules.get(target.__module__)
    if "<" in target.__qualname__ or (
        target.__module__ == "__main__" and not hasattr(module, "__file__")
    ):
        raise Refused(
            f"Other processes can't import {target.__qualname__}. "
            "Define it at the top level of a file."
        )
    in_recipe = module is sys.modules.get(sources.MODULE)
    return stored_path(
        f"{sources.MODULE if in_recipe else target.__module__}.{target.__qualname__}"
    )


def dataclass_entries(value: Any) -> Node:
    """The fields of a dataclass or of an instance, as far as they have values."""
    entries = {}
    for field in dataclasses.fields(value):
        if hasattr(value, field.name) and (field.init or field.name.startswith("_")):
            entries[field.name] = getattr(value, field.name)
        elif field.init and field.default_factory is not dataclasses.MISSING:
            entries[field.name] = field.default_factory()
    return entries


def _from_dataclass(value: Any, expected: Type, folder: Path | None, key: str) -> Any:
    """`value` is a hydra-zen config, an instance of one, or an object that is its own config."""
    entries = dataclass_entries(value)
    if TARGET not in entries and type(value) is not expected.record:
        entries[TARGET] = import_path(value if isinstance(value, type) else type(value))
    if entries.get(TARGET) == "hydra_zen.funcs.get_obj":
        return plain(sources.locate(entries["path"]), Type(), folder, key)
    if entries.get(TARGET) == "hydra_zen.funcs.zen_processing" and "_zen_wrappers" not in entries:
        entries[TARGET] = entries.pop("_zen_target")
        entries["_partial_"] = entries.pop("_zen_partial", False)
        for name in entries.pop("_zen_exclude", ()):
            del entries[name]
    for name in ("_recursive_", "_convert_", "_partial_", "_args_"):
        if name in ("_recursive_", "_convert_") or not entries.get(name):
            entries.pop(name, None)
    given = {k: v for k, v in entries.items() if not (isinstance(v, str) and v == "???")}
    return _from_mapping(given, expected, folder and getattr(value, ORIGIN, folder), key)


def _from_mapping(entries: Node, expected: Type, folder: Path | None, key: str) -> Node:
    target = target_of(entries, expected)
    if target is None:
        value_type = expected.value or Type()
        return {k: plain(v, value_type, folder, f"{key}.{k}") for k, v in entries.items()}
    node: Node = {}
    if PLUGIN in entries:
        node[PLUGIN] = entries[PLUGIN]
    elif TARGET in entries and target is not expected.record:
        plugin = registry.plugin_of(target, expected.kind) if expected.kind else None
        node = {PLUGIN: plugin.qualified_name} if plugin else {TARGET: import_path(target)}
    signature = signature_of(target)
    for name, value in settings_in(entries).items():
        node[name] = plain(value, signature.type_of(name), folder, f"{key}.{name}")
    return node


def _takes_only_paths(expected: Type) -> bool:
    """Whether text would become a `Path`, which makes a folder named `s3:` of a URL."""
    members = (expected.item or expected).members
    return str not in members and any(member in (Path, PurePath) for member in members)


def _absolute(text: str, expected: Type, folder: Path) -> str:
    if expected.item and not expected.is_text:
        expected = expected.item
    if not text or "://" in text or isinstance(text, WasRelative):
        return text
    path = os.path.expanduser(text)  # noqa: PTH111  (Path.expanduser raises on "~name")
    is_path = expected.marked(Mark.PATH) or (
        expected.marked(Mark.PATH_OR_NAME) and (text[0] in "./~" or os.path.exists(folder / path))  # noqa: PTH110
    )
    if not is_path:
        return text
    absolute = os.path.normpath(folder / path)
    return absolute if Path(path).is_absolute() else WasRelative(absolute)
