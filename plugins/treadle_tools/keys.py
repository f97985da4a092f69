"""A config's tree as settings by dotted key."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from treadle.config.identity import OPERATIONAL_SLOTS
from treadle.config.overrides import find
from treadle.config.tree import PLUGIN, TARGET, Node
from treadle.contracts.component import Mark
from treadle.errors import Refused


def flatten(tree: Node, paths: Mapping[str, str] | None = None) -> dict[str, Any]:
    """A component's own key holds its name. `paths` replaces absolute paths by portable ones."""

    def portable(value: Any) -> Any:
        if isinstance(value, list):
            return [portable(item) for item in value]
        return paths.get(value, value) if paths and isinstance(value, str) else value

    def entries(value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict) and value:
            for name, child in value.items():
                yield from entries(child, key if name in (PLUGIN, TARGET) else f"{key}.{name}")
        elif isinstance(value, list) and any(isinstance(child, dict) for child in value):
            for index, child in enumerate(value):
                yield from entries(child, f"{key}.{index}")
        else:
            yield key, portable(value)

    return {key: value for slot, node in tree.items() for key, value in entries(node, slot)}


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def is_operational(tree: Node, key: str) -> bool:
    """Whether a key leaves results as they are. This loads the plugins on the way to it."""
    path = tuple(key.split("."))
    if path[0] in OPERATIONAL_SLOTS:
        return True
    own = {path[0]: copy.deepcopy(tree[path[0]])}
    ways = (path[:length] for length in range(2, len(path) + 1))
    try:
        return any(find(own, way)[2].marked(Mark.OPERATIONAL) for way in ways)
    except Refused:
        return False  # No override can name it, as with a dict's key that holds a dot.


def is_path(tree: Node, key: str) -> bool:
    """Whether a key holds a path, or a list of them."""
    path = tuple(key.split("."))
    try:
        kind = find({path[0]: copy.deepcopy(tree[path[0]])}, path)[2]
    except Refused:
        return False
    kind = kind.item or kind
    return kind.marked(Mark.PATH) or kind.marked(Mark.PATH_OR_NAME)


def operational_keys(tree: Node) -> list[str]:
    """Those outside the slots that are operational as a whole."""
    mixed = {slot: node for slot, node in tree.items() if slot not in OPERATIONAL_SLOTS}
    return [key for key in flatten(mixed) if is_operational(tree, key)]
