"""Runs a run again from its folder, and compares the two records bit for bit."""

from __future__ import annotations

import datetime
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.config import identity
from treadle.config.resolved import Config
from treadle.config.tree import import_path, walk
from treadle.console import log
from treadle.contracts.callback import Callback
from treadle.errors import Failed, Refused
from treadle.job.job import Job
from treadle.store.folder import RunFolder
from treadle_tools import scheduled
from treadle_tools.api.train import launch
from treadle_tools.provenance import software
from treadle_tools.provenance.stopping import StopReplay, results_by_step, unequal

_ARITHMETIC = ("platform", "layout", "micro_batch", "precision", "compile", "threads")
"""The facts of an attempt that decide how sums are rounded."""


@dataclass(frozen=True)
class Verdict:
    step: int
    """The last step that was compared, which is the first that differs if any does."""
    compared: int
    """How many values."""
    differences: dict[str, tuple[float, float]]
    """At `step`, as recorded and as replayed."""
    changed_inputs: list[str]
    drift: list[str]
    """Whatever else isn't as it was."""

    @property
    def identical(self) -> bool:
        return not (self.differences or self.changed_inputs)


def replay(original: RunFolder, steps: int | None, overrides: Sequence[str] = ()) -> Verdict:
    """The replay has a hidden folder beside `original`, which nodes can reach, until it is done."""
    recorded = results_by_step(original)
    trained = [step for step, row in recorded.items() if "train/loss" in row]
    if not trained:
        raise Refused(f"{original.path} has recorded no training step, so there is none to replay.")
    if steps is not None and steps < trained[0]:
        log.info(f"The first step on record is {trained[0]}, so the replay goes that far.")
    last = max((step for step in trained if steps is None or step <= steps), default=trained[0])
    home = original.path.parent
    scratch = Path(
        tempfile.mkdtemp(prefix=".replay-", dir=home if os.access(home, os.W_OK) else None)
    )
    keep = False
    try:
        job = Job(_config(original, scratch, last, overrides))
        status = _run(job)
        verdict = _compare(original, job, last)
        if status > 128 or not (job.folder.has_done(()) or verdict.differences):
            keep = status < 128 and job.folder.exists()
            hint = f" See {job.folder.logs}" if keep else ""
            error = Failed(f"The replay didn't finish.{hint}")
            error.exit_status = status or 1
            raise error
        return verdict
    finally:
        if not keep:
            shutil.rmtree(scratch, ignore_errors=True)


def _config(original: RunFolder, scratch: Path, last: int, overrides: Sequence[str]) -> Config:
    stored = original.config()
    # Trackers and checkpoints would only leave traces. A sweep's pruning judges by other runs.
    callbacks = stored.build("callbacks")
    dropped = [
        f"~callbacks.{name}"
        for name, callback in callbacks.items()
        if name in ("checkpoint", "prune") or type(callback).sync is not Callback.sync
    ]
    base = stored.override([*dropped, "run.stages=prepare,train", "run.remote=null"])
    config = base.override(overrides)
    if lines := identity.differences(base.identity, config.identity):
        raise Refused("A replay takes only overrides that keep the run:\n  " + "\n  ".join(lines))
    tree, attempts = config.tree, original.manifest().get("attempts") or [{}]
    tree["run"]["dir"] = str(scratch)
    if not config.cache.parent.exists():  # The folder has come from another machine.
        tree["run"]["cache"] = config.override(["run.cache=null"]).tree["run"]["cache"]
    if threads := attempts[-1].get("threads"):
        tree["launcher"]["env"] = {"OMP_NUM_THREADS": str(threads), **tree["launcher"]["env"]}
    target = import_path(StopReplay)
    tree["callbacks"]["replay"] = {"_target_": target, "original": str(original.path), "step": last}
    return Config(tree, config.source, config.sources_in)


def _run(job: Job) -> int:
    status = launch(job)
    try:
        while job.plan.launcher.submits and scheduled.state_of(job.folder) in scheduled.ACTIVE:
            time.sleep(5)
    except KeyboardInterrupt:
        scheduled.cancel(job.folder)
        raise
    return status


def _compare(original: RunFolder, job: Job, last: int) -> Verdict:
    recorded, again = results_by_step(original), results_by_step(job.folder)
    compared, reached = 0, 0
    differences = {}
    for reached in sorted(step for step in recorded.keys() & again.keys() if step <= last):
        old, new = recorded[reached], again[reached]
        compared += len(old.keys() & new.keys())
        if differences := {name: (old[name], new[name]) for name in unequal(old, new)}:
            break
    then, now = original.manifest(), job.folder.manifest()
    drift = list(_drift(then, now))
    is_gpu = then.get("hardware", {}).get("kind") == "cuda"
    if differences and is_gpu and not original.config().train.deterministic:
        drift.append("GPU kernels vary from run to run without train.deterministic=true")
    return Verdict(reached, compared, differences, list(_changed_inputs(then, now, job)), drift)


def _changed_inputs(then: dict[str, Any], now: dict[str, Any], job: Job) -> Iterator[str]:
    old, new = then.get("fingerprints", {}), now.get("fingerprints", {})
    slots = {"data": "data", "tokenizer": "tokenizer", "weights": "model"}
    for name in (name for name in slots if name in old and new.get(name, old[name]) != old[name]):
        line = f"the {name} changed (fingerprint {old[name][:8]} → {new[name][:8]})"
        if files := _modified_since(then["created"], job.config.tree[slots[name]]):
            more = f" and {len(files) - 3} more" if len(files) > 3 else ""
            line += f"; modified since the run began: {', '.join(files[:3])}{more}"
        elif name == "tokenizer" and job.plan.tokenizer.fits:
            line += "; it is fitted to the data"
        yield line


def _modified_since(created: str, node: Any) -> list[str]:
    """The files that a component's settings name, and that are newer than the run."""
    began, found = datetime.datetime.fromisoformat(created).timestamp(), []
    for text in (value for value in walk(node) if isinstance(value, str) and value[:1] == os.sep):
        matches = [text] if Path(text).exists() else glob.glob(text, recursive=True)  # noqa: PTH207
        for path in map(Path, matches):
            files = filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])
            found += [str(file) for file in files if file.stat().st_mtime > began]
    return sorted(set(found))


def _drift(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    """Against each of the run's attempts, since any of them may have made the step."""
    if not now.get("attempts"):
        return
    replayed, seen = now["attempts"][-1], set()
    for attempt in then.get("attempts", ()):
        lines = software.changes(attempt, replayed)
        old, new = attempt | attempt.get("hardware", {}), replayed | replayed["hardware"]
        for key in ("name", "instructions", "cuda", "cudnn", *_ARITHMETIC):
            if key in old and old[key] != new.get(key):
                lines.append(f"{'device' if key == 'name' else key} {old[key]} → {new.get(key)}")
        for name, digest in attempt.get("code", {}).items():
            if name.startswith("recipe/") and replayed["code"].get(name) != digest:
                lines.append(f"the folder's {name}")
        since = (
            f" (as the run was from step {attempt['step']})" if len(then["attempts"]) > 1 else ""
        )
        yield from (line + since for line in lines if line not in seen)
        seen.update(lines)
