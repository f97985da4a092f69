"""Finds plugins by their entry points, and imports only the ones that are asked for."""

import functools
import importlib.metadata
import sys
from dataclasses import dataclass
from typing import Any

from treadle.errors import Refused, did_you_mean

KINDS = (
    "dataset", "tokenizer", "model", "objective", "optimizer", "schedule", "strategy", "callback",
    "launcher", "recipe",
)  # fmt: skip


def group_of(kind: str) -> str:
    return "treadle.strategies" if kind == "strategy" else f"treadle.{kind}s"


@dataclass(frozen=True)
class Plugin:
    """What is known of a plugin without importing it."""

    kind: str
    name: str
    package: str
    version: str
    entry_point: importlib.metadata.EntryPoint

    @property
    def qualified_name(self) -> str:
        return f"{self.package}:{self.name}"

    def load(self) -> Any:
        try:
            return self.entry_point.load()
        except (Exception, SystemExit) as error:
            raise Refused(
                f"The {self.kind} '{self.name}' of the package {self.package} {self.version} "
                f"failed to import: {type(error).__name__}: {error}"
            ) from None


@functools.cache
def _entry_points() -> importlib.metadata.EntryPoints:
    return importlib.metadata.entry_points()


@functools.cache
def plugins(kind: str) -> tuple[Plugin, ...]:
    found = []
    packages: dict[int, tuple[str, str]] = {}  # Reading a package's metadata takes milliseconds.
    for point in _entry_points().select(group=group_of(kind)):
        assert point.dist is not None
        if id(point.dist) not in packages:
            packages[id(point.dist)] = (_normalized(point.dist.name), point.dist.version)
        found.append(Plugin(kind, point.name, *packages[id(point.dist)], point))
    return tuple(sorted(found, key=lambda plugin: (plugin.name, plugin.package)))


def find(kind: str, name: str) -> Plugin:
    """The plugin called `name` or `package:name`."""
    package, _, bare = name.rpartition(":")
    known = plugins(kind)
    matches = [p for p in known if p.name == bare and _normalized(package) in ("", p.package)]
    if not matches:
        names = [p.qualified_name if package else p.name for p in known]
        raise Refused(f"No {kind} named '{name}' is installed. {did_you_mean(name, names)}")
    if len(matches) > 1:
        choices = " or ".join(match.qualified_name for match in matches)
        raise Refused(f"More than one package has a {kind} named '{name}'. Write {choices}.")
    return matches[0]


def plugin_of(target: object, kind: str) -> Plugin | None:
    """The plugin that is the already imported `target`, if it is registered."""
    for plugin in plugins(kind):
        module = sys.modules.get(plugin.entry_point.module)
        if getattr(module, plugin.entry_point.attr or "", None) is target:
            return plugin
    return None


def default_for(slot: str, tree: dict[str, Any]) -> Any:
    """What fills `slot` if a recipe leaves it out, given the slots before it in `tree`."""
    return _entry_points().select(group="treadle.defaults")["slots"].load()(slot, tree)


def _normalized(package: str) -> str:
    return package.lower().replace("_", "-").replace(".", "-")
