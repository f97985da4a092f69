"""Reads a component's settings off its signature, and checks values against them."""

import collections.abc
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic

from treadle.contracts.adapter import Adapter
from treadle.contracts.callback import Callback
from treadle.contracts.component import Component, Mark
from treadle.contracts.dataset import Dataset
from treadle.contracts.filter import Filter
from treadle.contracts.launcher import Launcher
from treadle.contracts.model import Model
from treadle.contracts.objective import Objective
from treadle.contracts.optimizer import Optimizer
from treadle.contracts.schedule import Schedule
from treadle.contracts.stage import Stage
from treadle.contracts.strategy import Strategy
from treadle.contracts.task import Task
from treadle.contracts.tokenizer import Tokenizer
from treadle.errors import Refused

CONTRACTS: dict[str, type[Component]] = {
    "dataset": Dataset, "tokenizer": Tokenizer, "model": Model, "objective": Objective,
    "optimizer": Optimizer, "schedule": Schedule, "strategy": Strategy, "callback": Callback,
    "launcher": Launcher, "stage": Stage, "adapter": Adapter, "filter": Filter, "task": Task,
}  # fmt: skip
REQUIRED: Any = inspect.Parameter.empty

_SEQUENCES = (list, tuple, set, frozenset, collections.abc.Sequence, collections.abc.Collection)
_MAPPINGS = (dict, collections.abc.Mapping, collections.abc.MutableMapping)


@dataclass(frozen=True)
class Type:
    """The questions that configs ask of an annotation."""

    annotation: Any = Any

    def _walk(self) -> Iterator[Any]:
        """The members of its unions, and the marks around them."""
        origin, args = get_origin(self.annotation), get_args(self.annotation)
        if origin is Annotated:
            yield from (mark for mark in args[1:] if isinstance(mark, Mark))
            yield from Type(args[0])._walk()
        elif origin in (Union, types.UnionType):
            for member in args:
                yield from Type(member)._walk()
        else:
            yield self.annotation

    @property
    def members(self) -> list[Any]:
        return [m for m in self._walk() if not isinstance(m, Mark) and m is not type(None)]

    def marked(self, mark: Mark) -> bool:
        if mark is Mark.PATH and any(_is_subclass(m, PurePath) for m in self.members):
            return True
        return any(item is mark for item in self._walk())

    @property
    def optional(self) -> bool:
        return any(member is type(None) for member in self._walk())

    @property
    def is_deferred(self) -> bool:
        """Whether it takes a `functools.partial`: a class with its settings, to be made later."""
        return any((get_origin(m) or m) is functools.partial for m in self.members)

    @property
    def is_text(self) -> bool:
        """Whether each single value that it takes is text."""
        singles = [m for m in self.members if (get_origin(m) or m) not in _SEQUENCES]
        return bool(singles) and all(
            m is str
            or _is_subclass(m, PurePath)
            or (get_origin(m) is Literal and all(isinstance(a, str) for a in get_args(m)))
            for m in singles
        )

    @property
    def item(self) -> "Type | None":
        """The type of the items, if it takes a sequence."""
        for member in self.members:
            if (get_origin(member) or member) in _SEQUENCES:
                args = [arg for arg in get_args(member) if arg is not ...]
                return Type(functools.reduce(lambda a, b: a | b, args) if args else Any)
        return None

    @property
    def value(self) -> "Type | None":
        """The type of the values, if it takes a mapping."""
        for member in self.members:
            if (get_origin(member) or member) in _MAPPINGS:
                return Type((get_args(member) or (Any, Any))[1])
        return None

    @property
    def kind(self) -> str | None:
        """The kind of plugin that it takes, if any."""
        kinds = (k for m in self.members for k, c in CONTRACTS.items() if _is_subclass(m, c))
        return next(kinds, None)

    @property
    def record(self) -> type | None:
        """The plain dataclass that it takes, if any."""
        classes = (m for m in self.members if isinstance(m, type) and dataclasses.is_dataclass(m))
        return None if self.kind else next(classes, None)

    def validate(self, value: Any, key: str) -> Any:
        """`value` converted to this type."""
        if self.item and value is not None and not isinstance(value, _SEQUENCES[:4]):
            scalar_allowed = len(self.members) > 1
            value = value if scalar_allowed else [value]
        if isinstance(value, bool) and self.members and not {bool, Any, object} & {*self.members}:
            raise Refused(f"{key}: expected {self}, but got {str(value).lower()}.")
        try:
            return _adapter(self.annotation).validate_python([value])[0]
        except pydantic.PydanticUserError:
            return value  # An annotation that pydantic can't read checks nothing.
        except pydantic.ValidationError as error:
            if self.value and self.value.kind and isinstance(value, str | list | tuple):
                raise Refused(
                    f"{key}: give each {self.value.kind} a name of your choice. Write "
                    f'+{key}.NAME=PLUGIN, or in a recipe {{"NAME": conf(Plugin)()}}.'
                ) from None
            reasons = dict.fromkeys(
                problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
                for problem in error.errors()
            )
            raise Refused(f"{key}: {value!r} is not valid: {', or '.join(reasons)}.") from None

    def __str__(self) -> str:
        def spell(member: Any) -> str:
            origin, args = get_origin(member), get_args(member)
            if origin is Literal:
                return " | ".join(map(str, args))
            if origin in _SEQUENCES:
                return f"list of {Type(member).item}"
            if origin in _MAPPINGS:
                return f"dict of {Type(args[1])}"
            is_path = member is str and self.marked(Mark.PATH)
            return "path" if is_path else str(getattr(member, "__name__", member))

        spelled = " | ".join(dict.fromkeys(map(spell, self.members)))
        return f"{spelled} | null" if self.optional else spelled


_adapters: dict[int, tuple[Any, Any]] = {}


def _adapter(annotation: Any) -> Any:
    """Cached by identity: annotations may be unhashable, and `int | float == float | int`."""
    if id(annotation) not in _adapters:
        settings = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        # In a list, because pydantic takes no settings for a dataclass at the top.
        listed: Any = types.GenericAlias(list, (annotation,))
        adapter = pydantic.TypeAdapter(listed, config=settings)
        _adapters[id(annotation)] = (annotation, adapter)
    return _adapters[id(annotation)][1]


@dataclass(frozen=True)
class Setting:
    type: Type
    default: Any = REQUIRED


@dataclass(frozen=True)
class Signature:
    settings: dict[str, Setting]
    open_ended: bool
    """Whether it has `**kwargs`."""

    def type_of(self, name: str) -> Type:
        return self.settings[name].type if name in self.settings else Type()

    def accepts(self, name: str) -> bool:
        return self.open_ended or name in self.settings


@functools.cache
def signature_of(target: Callable[..., Any]) -> Signature:
    try:
        parameters = inspect.signature(target).parameters.values()
    except ValueError:
        return Signature({}, open_ended=True)
    fields = getattr(target, "__dataclass_fields__", {})
    settings = {}
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        factory = getattr(fields.get(parameter.name), "default_factory", None)
        default = factory() if callable(factory) else parameter.default
        settings[parameter.name] = Setting(Type(_annotation(target, parameter)), default)
    return Signature(settings, any(p.kind is p.VAR_KEYWORD for p in parameters))


def _annotation(target: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Evaluated on its own, so that one name under TYPE_CHECKING doesn't spoil the others."""
    if parameter.annotation is REQUIRED:
        return Any
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    for owner in getattr(target, "__mro__", (target,)):
        scope = vars(sys.modules.get(owner.__module__, typing))
        try:
            return typing.get_type_hints(holder, scope, include_extras=True)["it"]
        except (NameError, AttributeError, TypeError):
            continue
    return Any


def _is_subclass(candidate: Any, parent: type) -> bool:
    return isinstance(candidate, type) and parent in candidate.__mro__
