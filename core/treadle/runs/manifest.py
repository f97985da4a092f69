"""manifest.json: which run a folder holds, and what it was made with."""

from __future__ import annotations

import datetime
import importlib.metadata
import platform
from typing import TYPE_CHECKING, Any

from treadle.runs.files import write_json
from treadle.runs.folder import FORMAT, RunFolder

if TYPE_CHECKING:
    from treadle.plan import Plan


def record(folder: RunFolder, plan: Plan, fingerprints: dict[str, str]) -> None:
    """Create the manifest, or add what is now known. Fingerprints are empty before `prepare`."""
    manifest = folder.manifest() or {
        "format": FORMAT,
        "created": _now(),
        "identity": plan.config.identity,
        "versions": _versions(),
        "fingerprints": {},
        "attempts": [],
    }
    manifest["fingerprints"] |= fingerprints
    write_json(folder.path / "manifest.json", manifest)


def record_attempt(folder: RunFolder, plan: Plan, step: int) -> None:
    """Note that ranks have started or resumed training from `step`."""
    manifest = folder.manifest()
    attempt = {"time": _now(), "step": step, "layout": str(plan.layout), "versions": _versions()}
    manifest["attempts"].append(attempt)
    write_json(folder.path / "manifest.json", manifest)


def _versions() -> dict[str, Any]:
    packages = {name: importlib.metadata.version(name) for name in ("treadle", "torch")}
    return {"python": platform.python_version(), **packages}


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
