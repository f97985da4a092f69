"""The public names and signatures, and whether a change to them keeps old programs working.

`python tests/support/public_api.py` records additions in tests/compatibility/api.json, and refuses
a change that breaks the record. Before a first release, `--replace` overrules that.
"""

import abc
import importlib
import inspect
import json
import pkgutil
import sys

import treadle
import treadle_plugins
from manual import ROOT, commands, flags
from treadle.config import registry
from treadle_tools.description import settings_of

FILE = ROOT / "tests/compatibility/api.json"
MODULES = ["treadle", "treadle.data", "treadle.nn", "treadle.testing"]


def surface():
    """By name: `parameters` as `name`, `*name` (by keyword only) or `name=default`, and marks."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found |= entries(f"{module.__name__}.{name}", getattr(module, name))
    for package in pkgutil.iter_modules(treadle_plugins.__path__, "treadle_plugins."):
        for name in importlib.import_module(package.name).__all__ if package.ispkg else ():
            found[f"{package.name}.{name}"] = {}
    for plugin in registry.of_package("treadle"):
        found[plugin.address] = (
            {} if plugin.kind in ("recipe", "command") else _settings(plugin.load())
        )
    for name, command in commands().items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        found[name] = {"parameters": [f"_{'' if p.required else '=optional'}" for p in arguments]}
        found |= {f"{name} {flag}": {} for flag in flags(command)}
    return dict(sorted(found.items()))


def entries(name, value):
    if not inspect.isclass(value):
        return {name: _signature(value) if inspect.isfunction(value) else {}}
    made_by_treadle = value in (treadle.Context, treadle.Plan, treadle.Config)
    own_init = "__init__" in vars(value) and not getattr(value, "_is_protocol", False)
    found = {name: _signature(value) if own_init and not made_by_treadle else {}}
    subclassed = bool({treadle.Component, abc.ABC} & {*value.__mro__})
    for owner in reversed(value.__mro__):
        if not owner.__module__.startswith(("treadle", value.__module__)):
            continue
        for member in [*inspect.get_annotations(owner), *vars(owner)]:
            if member.startswith("_") and member not in ("__len__", "__getitem__", "__call__"):
                continue
            raw, entry = vars(owner).get(member), {}
            raw = raw.__func__ if isinstance(raw, classmethod | staticmethod) else raw
            if inspect.isfunction(raw):
                entry = _signature(raw) | ({"overridden": True} if subclassed else {})
            if getattr(raw, "__isabstractmethod__", False):
                entry["abstract"] = True
            found[f"{name}.{member}"] = entry
    return found


def _signature(function):
    spelled = []
    for p in inspect.signature(function).parameters.values():
        if p.name.startswith("_") or p.name in ("self", "cls"):
            continue
        star = {p.KEYWORD_ONLY: "*", p.VAR_POSITIONAL: "**", p.VAR_KEYWORD: "***"}.get(p.kind, "")
        plain = isinstance(p.default, bool | int | float | str | tuple | None)
        default = f"={p.default!r}" if plain else "" if p.default is p.empty else "=..."
        spelled.append(f"{star}{p.name}{'=...' if len(star) > 1 else default}")
    return {"parameters": spelled}


def _settings(target):
    """Defaults are pinned too: a run's identity leaves out the settings that have them."""
    spelled = [
        f"*{s.name}" + ("" if s.required else f"={s.spelled_default}") for s in settings_of(target)
    ]
    return {"parameters": spelled}


def breaks(old, new):
    """A sentence for each way in which something written against `old` could fail with `new`."""
    for name, was in old.items():
        if name not in new:
            yield f"{name} is gone."
            continue
        before, after = was.get("parameters", []), new[name].get("parameters", [])
        if was.get("overridden") and before != after:
            yield f"{name} has other parameters than plugins' overrides of it: {after}."
            continue
        placed = [p for p in before if not p.startswith("*")]
        kept = [_keeps(p, q) for p, q in zip(placed, [*after, *[""] * len(placed)], strict=False)]
        kept += [any(_keeps(p, q) for q in after) for p in before[len(placed) :]]
        for parameter, is_kept in zip(before, kept, strict=True):
            if not is_kept:
                yield f"{name} has moved, dropped or changed {parameter}."
        if sum("=" not in p for p in after) > sum("=" not in p for p in before):
            yield f"{name} has a new required parameter."
    for name, entry in new.items():
        owner = name.rpartition(".")[0]
        if entry.get("abstract") and owner in old and not old.get(name, {}).get("abstract"):
            yield f"{name} is newly abstract, so existing subclasses can't be made."


def _keeps(before, after):
    return before in (after, after.partition("=")[0], f"*{after}")


def recorded():
    return json.loads(FILE.read_text())


if __name__ == "__main__":
    now = surface()
    if "--replace" not in sys.argv and (problems := list(breaks(recorded(), now))):
        sys.exit("\n".join(problems))
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in now.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
