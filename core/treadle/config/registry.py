"""Finds plugins by their entry points, and imports only the ones that are asked for."""

import contextlib
import functools
import importlib.metadata
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from treadle import tools
from treadle.errors import Refused, did_you_mean

KINDS = (
    "dataset", "tokenizer", "model", "objective", "optimizer", "schedule", "strategy", "callback",
    "launcher", "adapter", "filter", "task", "stage", "command", "recipe",
)  # fmt: skip

_FIRST_NAMES = {
    "dataset": "blend hub megatron synthetic text",
    "tokenizer": "bpe bytes extended hf",
    "model": "bert gpt hf llama",
    "objective": "causal mlm",
    "optimizer": "adamw lean_adamw muon",
    "schedule": "constant cosine linear wsd",
    "strategy": "auto ddp fsdp2 single tp",
    "callback": "checkpoint early_stop profiler progress samples tensorboard wandb",
    "launcher": "external local slurm",
    "stage": "eval export",
    "command": "cancel check diff doctor eval export generate lock logs plugins prepare replay "
    "report runs show sweep sync train",
    "recipe": "bert_mlm gpt3_126m gpt3_126m_muon gpt3_20b gpt3_5b llama31_8b_dapt llama_1b "
    "quickstart smollm2_dapt",
}
"""The built-ins of the first release. Any later one may have a name that a package had before."""

_Packages: TypeAlias = dict[str, tuple[str, list[importlib.metadata.EntryPoint]]]
"""By name, the version and entry points of each package that has plugins."""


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

    @property
    def is_built_in(self) -> bool:
        return self.package == "treadle"

    def load(self) -> Any:
        try:
            return self.entry_point.load()
        except (Exception, SystemExit) as error:
            raise Refused(
                f"The {self.kind} '{self.name}' of the package {self.package} {self.version} "
                f"failed to import: {type(error).__name__}: {error}"
            ) from None


@functools.cache
def plugins(kind: str) -> tuple[Plugin, ...]:
    found = [
        Plugin(kind, point.name, package, version, point)
        for package, (version, points) in _installed().items()
        for point in points
        if point.group == group_of(kind)
    ]
    return tuple(sorted(found, key=lambda plugin: (plugin.name, plugin.package)))


@functools.cache
def _installed() -> _Packages:
    """A package that is installed twice counts where it comes first on the path."""
    found: _Packages = {}
    for folder in reversed(sys.path):
        with contextlib.suppress(OSError):
            found |= _packages_in(str(path := Path(folder).absolute()), path.stat().st_mtime_ns)
    return found


@functools.cache
def _packages_in(folder: str, _changed: int) -> _Packages:
    found = {}
    for package in importlib.metadata.distributions(path=[folder]):
        with contextlib.suppress(Exception):  # Damaged metadata hides only its own plugins.
            if points := [p for p in package.entry_points if p.group.startswith("treadle.")]:
                found[_normalized(package.name)] = (package.version, points)
    return found


def forget() -> None:
    """Look again next time, as packages may have been installed."""
    _installed.cache_clear()
    plugins.cache_clear()


def find(kind: str, name: str) -> Plugin:
    """The plugin called `name` or `package:name`."""
    package, _, bare = name.rpartition(":")
    known = plugins(kind)
    matches = [p for p in known if p.name == bare and _normalized(package) in ("", p.package)]
    if not matches:
        names = [p.qualified_name if package else p.name for p in known]
        hint = " ".join(strays(bare)) or did_you_mean(name, names)
        raise Refused(f"No {kind} named '{name}' is installed. {hint}")
    matches = _without_those_that_yield(matches)
    if len(matches) > 1:
        choices = " or ".join(match.qualified_name for match in matches)
        raise Refused(f"More than one package has a {kind} named '{name}'. Write {choices}.")
    return matches[0]


def _without_those_that_yield(matches: list[Plugin]) -> list[Plugin]:
    """Of plugins with one kind and name, those that the bare name may mean.

    A command that worked must keep its meaning. So a built-in that came after the first release
    yields to another package, and other packages yield to the first commands and stages.
    """
    kind, name = matches[0].kind, matches[0].name
    built_in = [plugin for plugin in matches if plugin.is_built_in]
    others = [plugin for plugin in matches if not plugin.is_built_in]
    if name not in _FIRST_NAMES.get(kind, "").split():
        return others or built_in
    if kind in ("command", "stage"):
        return built_in or others
    return matches


def shortest_name(plugin: Plugin) -> str:
    """Its bare name if that means this plugin, and otherwise `package:name`."""
    namesakes = [other for other in plugins(plugin.kind) if other.name == plugin.name]
    is_meant = _without_those_that_yield(namesakes) == [plugin]
    return plugin.name if is_meant else plugin.qualified_name


def strays(name: str | None = None, package: str | None = None) -> list[str]:
    """A sentence on each entry point, or each of this name or package, in an unknown group."""
    groups = [group_of(kind) for kind in (*KINDS, "trial", "default")]
    return [
        f"The package {owner} has '{point.name}' in the entry-point group '{point.group}', which "
        f"Treadle doesn't know. {did_you_mean(point.group, groups)}"
        for owner, (_, points) in _installed().items()
        for point in points
        if point.group not in groups and name in (None, point.name)
        if package is None or _normalized(package) == owner
    ]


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
        kinds = dict.fromkeys(plugin.kind for plugin in matches)
        by_kind = ([plugin for plugin in matches if plugin.kind == each] for each in kinds)
        return [plugin for alike in by_kind for plugin in _without_those_that_yield(alike)]
    hint = did_you_mean(name, (p.qualified_name if package else p.name for p in known))
    raise Refused(f"No {kind or 'plugin'} named '{name}' is installed. {hint}")


def of_package(package: str) -> list[Plugin]:
    """The plugins of an installed distribution: at least one."""
    known = everything()
    if own := [plugin for plugin in known if plugin.package == _normalized(package)]:
        return own
    hint = " ".join(strays(package=package)) or did_you_mean(package, (p.package for p in known))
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
    return tools.load("slots")(slot, tree)


def _normalized(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package.lower())
