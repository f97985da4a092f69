"""What a recipe file is written with."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, cast

from hydra_zen import builds

from treadle import tools
from treadle.config import overrides as grammar
from treadle.config import registry
from treadle.config.schema import signature_of
from treadle.config.settings import Run, Train
from treadle.config.tree import (
    ORIGIN,
    PLUGIN,
    SLOTS,
    TARGET,
    UNCALLED,
    Node,
    dataclass_entries,
    is_node,
    plain,
    settings_in,
)
from treadle.contracts.callback import Callback
from treadle.contracts.dataset import Dataset
from treadle.contracts.launcher import Launcher
from treadle.contracts.model import Model
from treadle.contracts.objective import Objective
from treadle.contracts.optimizer import Optimizer
from treadle.contracts.schedule import Schedule
from treadle.contracts.strategy import Strategy
from treadle.contracts.tokenizer import Tokenizer
from treadle.errors import Refused, did_you_mean

P = ParamSpec("P")
T = TypeVar("T")


class _Builds(Protocol):
    _target_: Any


Slot: TypeAlias = T | type[_Builds] | _Builds | str | None


def conf(target: Callable[P, T]) -> Callable[P, T]:
    """`hydra_zen.builds`, typed as `target` itself so that editors check the arguments."""

    def configure(*args: Any, **settings: Any) -> Any:
        signature = signature_of(target)
        for name in settings:
            if not signature.accepts(name):
                hint = tools.suggestions.translate(name) or did_you_mean(name, signature.settings)
                raise Refused(f"{target.__name__} has no setting '{name}'. {hint}")
        settings |= dict(zip(signature.settings, args, strict=False))
        config = cast(Any, builds)(target, **settings)
        setattr(config, ORIGIN, _folder_of(_calling_frame()))
        return config

    setattr(configure, UNCALLED, target.__name__)
    return configure


class ChainOfRuns:
    """As much as the core knows of `treadle.Chain`, which a recipe file may define instead."""

    _module: Any


@dataclass(frozen=True, kw_only=True, repr=False)
class Recipe:
    """A run, as a choice for each slot: `conf(X)(...)`, any `builds(...)`, or a plugin's name."""

    data: Slot[Dataset] = None
    tokenizer: Slot[Tokenizer] = None
    model: Slot[Model] = None
    objective: Slot[Objective] = None
    optimizer: Slot[Optimizer] = None
    schedule: Slot[Schedule] = None
    strategy: Slot[Strategy] = None
    launcher: Slot[Launcher] = None
    callbacks: Mapping[str, Slot[Callback]] | Sequence[Slot[Callback]] = ()
    """Merged by name with the default callbacks. None drops one."""
    train: Train = field(default_factory=Train)
    run: Run = field(default_factory=Run)
    sweep: Sequence[str] = ()
    """Arguments for `treadle sweep`, as on its command line. Other commands ignore them."""

    _origins: Mapping[str, tuple[object, Path]] = field(
        default_factory=dict, repr=False, compare=False
    )
    _module: Any = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # A slot that a derived recipe inherits keeps the folder that its paths are relative to.
        frame = _calling_frame()
        origins = {slot: (getattr(self, slot), _folder_of(frame)) for slot in SLOTS}
        origins |= {s: known for s, known in self._origins.items() if known[0] is origins[s][0]}
        object.__setattr__(self, "_origins", origins)
        object.__setattr__(self, "_module", sys.modules.get(frame.f_globals.get("__name__", "")))

    def __repr__(self) -> str:
        lines = []
        for name in (each.name for each in dataclasses.fields(self) if each.repr):
            if value := getattr(self, name):
                lines.append(f"    {name}={_readable(value)},\n")
        return f"Recipe(\n{''.join(lines)})"

    def replace(self, **slots: Any) -> Recipe:
        """A copy with whole slots replaced."""
        return dataclasses.replace(self, **slots)

    def override(self, *overrides: str | Mapping[str, Any], folder: Path | None = None) -> Recipe:
        """A copy with overrides applied: `"optimizer.lr=1e-4"`, or `{"optimizer.lr": 1e-4}`."""
        if not all(isinstance(each, str | Mapping) for each in overrides):
            raise Refused("override() takes strings, one by one: recipe.override(*lines).")
        lines = [line for each in overrides for line in grammar.as_lines(each)]
        changed = {grammar.Override.parse(line).path[0] for line in lines}
        tree = to_tree(self, lines, folder or _folder_of(_calling_frame()))
        dropped = dict.fromkeys(registry.default_for("callbacks", tree))
        tree["callbacks"] = dropped | tree["callbacks"]
        for section, record in (("train", Train), ("run", Run)):
            tree[section] = record(**tree[section])
        return self.replace(**{slot: tree.get(slot) for slot in changed})


def to_tree(recipe: Recipe, overrides: Sequence[str], folder: Path) -> Node:
    """The recipe's slots, with defaults and `overrides`, whose paths are relative to `folder`."""
    parsed = [grammar.Override.parse(line) for line in overrides]
    tree: Node = {}
    for slot, expected in SLOTS.items():
        value, origin = recipe._origins[slot]
        own = [override for override in parsed if override.path[0] == slot]
        if slot == "callbacks":
            tree[slot] = _callbacks(value, registry.default_for(slot, tree), origin)
        else:
            tree[slot] = plain(value, expected, origin, slot)
        if expected.record and not isinstance(tree[slot], dict | None):
            raise Refused(f"{slot}: expected {expected}(...), but got {value!r}.")
        grammar.apply(tree, [o for o in own if len(o.path) == 1], folder)
        if tree.get(slot) is None:
            default = registry.default_for(slot, tree) if expected.kind else {}
            tree[slot] = plain(default, expected, None, slot)
        grammar.apply(tree, [o for o in own if len(o.path) > 1], folder)
    tree["callbacks"] = {name: node for name, node in tree["callbacks"].items() if node}
    return tree


def _callbacks(given: Any, defaults: Node, folder: Path) -> Node:
    expected = SLOTS["callbacks"]
    merged: Node = plain(defaults, expected, None, "callbacks")
    if isinstance(given, Mapping):
        return merged | cast(Node, plain(given, expected, folder, "callbacks"))
    if not isinstance(given, list | tuple):
        raise Refused("callbacks: expected a dict of callbacks by name, or a list of them.")
    named: Node = {}
    for node in plain(dict(enumerate(given)), expected, folder, "callbacks").values():
        name = (node.get(PLUGIN) or node[TARGET]).replace(":", ".").rpartition(".")[2].lower()
        if named.setdefault(name, node) is not node:
            raise Refused(f"callbacks: two are called '{name}'. Name them in a dict instead.")
    return merged | named


def _readable(value: Any) -> str:
    """A slot's value as a call with the settings that it was given: `Text(split=(90, 10))`."""
    if isinstance(value, Train | Run):
        given = {k: v for k, v in vars(value).items() if v != getattr(type(value)(), k)}
        value = {TARGET: type(value).__name__, **given}
    elif dataclasses.is_dataclass(value) and hasattr(value, TARGET):
        value = dataclass_entries(value)
    if is_node(value):
        name = value.get(PLUGIN, "").removeprefix("treadle:") or value[TARGET].rpartition(".")[2]
        settings = (f"{key}={_readable(child)}" for key, child in settings_in(value).items())
        return f"{name}({', '.join(settings)})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_readable(v)}" for key, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_readable, value)) + "]"
    return repr(value)


def _calling_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "dataclasses", "copy"):
        frame = frame.f_back
    return frame


def _folder_of(frame: FrameType) -> Path:
    """Where the calling file lies. At a prompt, the working directory."""
    file = frame.f_globals.get("__file__")
    return Path(file).absolute().parent if file else Path.cwd()
