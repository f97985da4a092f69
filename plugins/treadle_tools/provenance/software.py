"""The packages and source code behind a plan."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config import registry, sources

if TYPE_CHECKING:
    from treadle.plan.plan import Plan


def plugins(plan: Plan) -> dict[str, dict[str, str]]:
    """By key, each component that is an installed plugin."""
    found = {}
    for key, component in plan.components():
        matches = (registry.plugin_of(type(component), kind) for kind in registry.KINDS)
        if plugin := next(filter(None, matches), None):
            found[key] = {"name": plugin.name, "package": plugin.package, "version": plugin.version}
    return found


def versions(plan: Plan) -> dict[str, str]:
    """Those of `installed_versions`, and of each plugin's package."""
    return installed_versions() | {p["package"]: p["version"] for p in plugins(plan).values()}


@functools.cache
def installed_versions() -> dict[str, str]:
    """Of Python, Treadle, and what it depends on outside development."""
    lines = importlib.metadata.requires("treadle") or ()
    needed = {re.split(r"[^\w.-]", line)[0] for line in lines if not re.search(r"== .dev.", line)}
    found = {"python": platform.python_version()}
    for name in ["treadle", *sorted(needed)]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def code(plan: Plan) -> dict[str, str]:
    """Hashes of the recipe's files and of the components' packages, which show edits in place."""
    names = {type(component).__module__.partition(".")[0] for _, component in plan.components()}
    found = {}
    for name in sorted((names | {"treadle"}) - {sources.MODULE, "__main__"}):
        if file := getattr(sys.modules.get(name), "__file__", None):
            path = Path(file)
            is_package = path.name == "__init__.py"
            found[name] = _digest(sorted(path.parent.rglob("*.py")) if is_package else [path])
    if (folder := plan.config.sources_in) is not None:
        for name in plan.config.source.files:
            found[f"recipe/{name}"] = _digest([folder / name])
    return found


def changes(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """How the software of two of a manifest's records differs. Recipe files are left out."""
    old, new = then.get("versions", {}), now.get("versions", {})
    found = [f"{k} {old[k]} → {new[k]}" for k in old if k in new and old[k] != new[k]]
    old, new = then.get("code", {}), now.get("code", {})
    edited = [k for k in old if new.get(k, old[k]) != old[k] and not k.startswith("recipe/")]
    return found + [f"the source of {name}" for name in edited]


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with contextlib.suppress(OSError):
            digest.update(file.read_bytes() + b"\0")
    return digest.hexdigest()[:16]
