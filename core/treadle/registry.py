"""Finds plugins by their entry points, and imports only the ones that are asked for."""

import functools
import importlib.metadata
import re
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

    @property
    def address(self) -> str:
        """A name that no other plugin has, of any kind."""
        return f"{self.kind}/{self.qualified_name}"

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
    """Each package's, read on its own so that one with damaged metadata hides only its plugins."""
    found: list[importlib.metadata.EntryPoint] = []
    seen = set()
    for package in importlib.metadata.distributions():
        try:
            points = [p for p in package.entry_points if p.group.startswith("treadle.")]
            # A package that is installed twice counts where it comes first on the path.
            if points and (name := _normalized(package.name)) not in seen:
                seen.add(name)
                found += points
        except Exception:
            continue
    return importlib.metadata.EntryPoints(found)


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


def forget() -> None:
    """Look again next time, as packages may have been installed."""
    _entry_points.cache_clear()
    plugins.cache_clear()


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


def everything() -> list[Plugin]:
    return [plugin for kind in KINDS for plugin in plugins(kind)]


def search(text: str) -> list[Plugin]:
    """The plugins of any kind that `[kind/][package:]name` describes: at least one."""
    kind, _, name = text.rpartition("/")
    package, _, bare = name.rpartition(":")
    if kind and kind not in KINDS:
        raise Refused(f"'{kind}' is no kind of plugin. {did_you_mean(kind, KINDS)}")
    known = list(plugins(kind)) if kind else everything()
    if matches := [p for p in known if p.name == bare and _normalized(package) in ("", p.package)]:
        return matches
    hint = did_you_mean(name, (p.qualified_name if package else p.name for p in known))
    raise Refused(f"No {kind or 'plugin'} named '{name}' is installed. {hint}")


def of_package(package: str) -> list[Plugin]:
    """The plugins of an installed distribution: at least one."""
    known = everything()
    if own := [plugin for plugin in known if plugin.package == _normalized(package)]:
        return own
    hint = did_you_mean(package, (plugin.package for plugin in known))
    raise Refused(f"No installed package called '{package}' has Treadle plugins. {hint}")


def plugin_of(target: object, kind: str) -> Plugin | None:
    """The plugin that is the already imported `target`, if it is registered."""
    for plugin in plugins(kind):
        # Not `entry_point.module`, which raises on another package's malformed entry point.
        module, _, attribute = plugin.entry_point.value.partition("[")[0].partition(":")
        found: object = sys.modules.get(module.strip())
        for name in attribute.strip().split("."):
            found = getattr(found, name, None)
        if found is target:
            return plugin
    return None


def default_for(slot: str, tree: dict[str, Any]) -> Any:
    """What fills `slot` if a recipe leaves it out, given the slots before it in `tree`."""
    return load_default("slots")(slot, tree)


def load_default(name: str) -> Any:
    """Only Treadle's own count: installing a package never changes what a recipe means."""
    return find("default", f"treadle:{name}").load()


def _normalized(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package.lower())
