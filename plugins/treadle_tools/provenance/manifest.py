"""manifest.json: which run a folder holds, and what it was made with.

Nothing is taken from the environment's variables, so that a run folder can be shared.
"""

from __future__ import annotations

import datetime
import platform
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config import identity
from treadle.console import log
from treadle.files import write_json
from treadle.store.folder import FORMAT, RunFolder
from treadle_tools.keys import is_path, operational_keys
from treadle_tools.phases.timeline import has_phases
from treadle_tools.provenance import git, software

if TYPE_CHECKING:
    from treadle.config.resolved import Config
    from treadle.plan.plan import Plan

READING = 2
"""Raised when a correction makes the built-ins read the same inputs differently, or refuse them."""

BRANCHING = 2
"""The rules by which a run goes on from `run.parent`. Those of the first release left no mark."""


def differences(stored: dict[str, Any], config: Config) -> list[str]:
    """The settings in which `config` is another run than the manifest's.

    Once the data has a fingerprint, that speaks for it, so its files may have moved.
    """
    then, now = dict(stored.get("identity", {})), config.identity
    if "data" in stored.get("fingerprints", {}):
        for key in then.keys() & now.keys():
            if then[key] != now[key] and key.startswith("data.") and is_path(config.tree, key):
                then[key] = now[key]
    return identity.differences(then, now)


def began_earlier(folder: RunFolder, plan: Plan) -> bool:
    """Whether `folder` holds this run, prepared before the latest `READING`."""
    stored = folder.manifest() if folder.exists() else {}
    is_this_run = not differences(stored, plan.config)
    return is_this_run and stored.get("reading", 1) < READING and folder.prepared() is not None


def record(folder: RunFolder, plan: Plan, fingerprints: dict[str, str]) -> None:
    """Create the manifest, or add what is now known. Fingerprints are empty before `prepare`."""
    manifest = folder.manifest() or {
        "format": FORMAT,
        "id": uuid.uuid4().hex[:12],
        "created": _now(),
        "identity": plan.config.identity,
        "operational": operational_keys(plan.config.tree),
        "fingerprints": {},
        "versions": software.versions(plan),
        "plugins": software.plugins(plan),
        "code": software.code(plan),
        "git": _git_state(plan),
        "attempts": [],
        **({"branching": BRANCHING} if not plan.start.began_earlier else {}),
    }
    if fingerprints and not manifest["fingerprints"]:
        manifest["reading"] = READING
    manifest["fingerprints"] |= fingerprints
    manifest["identity"] = identity.without_secrets_in(manifest["identity"])
    write_json(folder.path / "manifest.json", manifest)


def record_attempt(folder: RunFolder, plan: Plan, step: int) -> None:
    """Note that ranks have started or resumed training from `step`, and report changed code."""
    import torch

    manifest = folder.manifest()
    hardware: dict[str, Any] = {"kind": plan.hardware.kind, "name": plan.hardware.name}
    hardware |= {"memory": plan.hardware.memory, "nodes": plan.shape[0], "devices": plan.shape[1]}
    if plan.hardware.kind == "cuda":
        hardware |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    else:
        hardware["instructions"] = torch.backends.cpu.get_cpu_capability()
    attempt = {
        "time": _now(),
        "step": step,
        "host": platform.node(),
        "platform": f"{platform.system()} {platform.machine()}",
        "hardware": hardware,
        "layout": str(plan.layout),
        "micro_batch": plan.micro_batch,
        "precision": plan.precision,
        "compile": plan.compile,
        "threads": torch.get_num_threads(),
        "versions": software.versions(plan),
        "code": software.code(plan),
    }
    earlier = [manifest, *manifest["attempts"]]
    if manifest["attempts"]:
        last = next((each["git"] for each in reversed(earlier) if "git" in each), None)
        if (now := _git_state(plan)) not in (last, None):
            attempt["git"] = now
    if changed := software.changes(earlier[-1], attempt):
        since = "last started" if manifest["attempts"] else "was created"
        log.warning(f"Changed since this run {since}: {', '.join(changed)}.")
    manifest.setdefault("hardware", hardware)
    if has_phases(plan):
        manifest["phases"] = [{"name": each.name, **asdict(each)} for each in plan.stretches]
    manifest["attempts"].append(attempt)
    write_json(folder.path / "manifest.json", manifest)


def _git_state(plan: Plan) -> dict[str, Any] | None:
    """Of the recipe file's checkout. An installed recipe has the working directory's instead."""
    file = plan.config.source.file
    is_own = file is not None and not {"site-packages", "dist-packages"} & {*Path(file).parts}
    return git.state(Path(file).parent if file and is_own else Path.cwd())


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
