"""A plugin's reference page, read off its signature and docstrings."""

from __future__ import annotations

import ast
import inspect
import json
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from treadle.config.registry import Plugin
from treadle.config.schema import REQUIRED, signature_of
from treadle.config.tree import PLUGIN, plain
from treadle.contracts.component import API_VERSION, Mark
from treadle.errors import Refused


@dataclass(frozen=True)
class SettingDescription:
    name: str
    type: str
    required: bool
    default: Any
    operational: bool
    doc: str

    @property
    def spelled_default(self) -> str:
        if self.required:
            return "required"
        is_word = isinstance(self.default, str) and self.default.isidentifier()
        return self.default if is_word else json.dumps(self.default, ensure_ascii=False)


@dataclass(frozen=True)
class Description:
    kind: str
    name: str
    package: str
    version: str
    target: str
    api_version: int | None
    doc: str
    settings: list[SettingDescription]

    def __str__(self) -> str:
        api = f", plugin API {self.api_version}" if self.api_version else ""
        if (self.api_version or 0) > API_VERSION:
            api += f" (too new: this Treadle has {API_VERSION})"
        lines = [f"{self.kind} {self.name} ({self.package} {self.version}{api})", self.target]
        lines += ["", self.doc] if self.doc else []
        lines += [""] if self.settings else []
        for setting in self.settings:
            default = " (required)" if setting.required else f" = {setting.spelled_default}"
            lines.append(f"{setting.name}: {setting.type}{default}")
            lines += textwrap.wrap(setting.doc, 96, initial_indent="    ", subsequent_indent="    ")
        return "\n".join(lines)


def describe(plugin: Plugin) -> Description:
    """This imports the plugin. A recipe, or a typer application, has its module's docstring."""
    target = plugin.load()
    is_recipe = plugin.kind == "recipe"
    if not is_recipe and not callable(target):
        raise Refused(f"The {plugin.kind} {plugin.qualified_name} is not a class.")
    has_own_doc = inspect.isclass(target) or inspect.isfunction(target)
    documented = target if has_own_doc else sys.modules[plugin.entry_point.module]
    doc = inspect.cleandoc(documented.__doc__ or "")
    return Description(
        kind=plugin.kind,
        name=plugin.name,
        package=plugin.package,
        version=plugin.version,
        target=plugin.entry_point.value,
        api_version=getattr(target, "api_version", None),
        # A dataclass without a docstring gets its signature for one.
        doc="" if doc.startswith(f"{getattr(target, '__name__', '?')}(") else doc,
        settings=[] if plugin.kind in ("recipe", "command") else settings_of(target),
    )


def settings_of(target: Callable[..., Any]) -> list[SettingDescription]:
    docs, described = _field_docs(target), []
    for name, setting in signature_of(target).settings.items():
        required = setting.default is REQUIRED
        try:
            default = None if required else plain(setting.default, setting.type, None, name)
        except Refused:
            default = repr(setting.default)
        if isinstance(default, dict) and default.keys() == {PLUGIN}:
            default = default[PLUGIN]
        operational = setting.type.marked(Mark.OPERATIONAL)
        described.append(
            SettingDescription(
                name, str(setting.type), required, default, operational, docs.get(name, "")
            )
        )
    return described


def _field_docs(target: object) -> dict[str, str]:
    """The string under each field, in the class or else in the nearest parent that has one."""
    docs = {}
    for owner in reversed(getattr(target, "__mro__", ())):
        if "__dataclass_fields__" not in vars(owner):
            continue
        try:
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
        except (OSError, TypeError, SyntaxError):
            continue
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(doc))):
                    docs[name] = " ".join(doc.split())
    return docs
