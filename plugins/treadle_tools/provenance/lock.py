"""A lock file: what a recipe resolved to, to check in beside it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from treadle.config.identity import without_secrets_in
from treadle.errors import Refused
from treadle.files import write_json
from treadle.job.job import Job
from treadle_tools.keys import flatten, is_operational, is_under
from treadle_tools.provenance import software

FORMAT = 1

# What each fingerprint follows from.
_INPUTS = {
    "data": ("data", "tokenizer"),
    "tokenizer": ("data", "tokenizer"),
    "weights": ("model", "data", "tokenizer"),
}


class Lockable(Protocol):
    """A run or a chain. `revisions` and `fingerprints` may download and tokenize."""

    def overrides(self) -> list[str]: ...
    def settings(self) -> dict[str, Any]: ...
    def is_default(self, key: str) -> bool: ...
    def packages(self) -> dict[str, str]: ...
    def revisions(self) -> dict[str, str]: ...
    def fingerprints(self) -> dict[str, str]: ...


def file_for(recipe: str) -> Path:
    """Beside a recipe file. For a recipe that is found by name, in the working directory."""
    if Path(recipe).is_file():
        return Path(recipe).with_suffix(".lock")
    return Path(f"{recipe.rpartition(':')[2]}.lock")


def write(subject: Job | Lockable, recipe: str) -> Path:
    """This prepares the data, to know its fingerprint, but asks nothing of this machine's GPUs."""
    now = RunLock(subject) if isinstance(subject, Job) else subject
    record = {"format": FORMAT, "overrides": now.overrides()}
    record |= {"settings": now.settings(), "packages": now.packages()}
    record |= {"revisions": now.revisions(), "fingerprints": now.fingerprints()}
    write_json(file := file_for(recipe), record)
    return file


def enforce(subject: Job | Lockable, recipe: str, swept: Sequence[str] = ()) -> None:
    """Refuse unless `subject` matches its recipe's lock in all but the `swept` keys."""
    present = RunLock(subject) if isinstance(subject, Job) else subject
    file = file_for(recipe)
    command = shlex.join(["treadle", "lock", recipe, *(() if swept else present.overrides())])
    stored = _read(file, command)

    def compare(section: str, now: dict[str, Any], is_free: Callable[[str], bool]) -> list[str]:
        then = stored[section]
        keys = [k for k in dict.fromkeys([*then, *now]) if not is_free(k)]
        changed = [k for k in keys if (k in then, then.get(k)) != (k in now, now.get(k))]
        return [f"{k}: {_shown(then, k)} in the lock, {_shown(now, k)} now" for k in changed]

    def is_swept(*slots: str) -> bool:
        return any(is_under(key, slots) for key in swept)

    packages = present.packages()
    both = packages.keys() & stored["packages"].keys()

    def is_free_setting(key: str) -> bool:
        # A setting that is newer than the lock means, at its default, what was locked.
        is_new = key not in stored["settings"] and present.is_default(key)
        return is_under(key, swept) or is_new

    lines = compare("settings", present.settings(), is_free_setting)
    lines += [f"the package {x}" for x in compare("packages", packages, lambda k: k not in both)]
    if not lines:  # Only now, because these may download and tokenize.
        found = compare("revisions", present.revisions(), is_swept)
        lines += [f"the revision of {line}" for line in found]
    if not lines:
        found = compare(
            "fingerprints", present.fingerprints(), lambda k: is_swept(*_INPUTS.get(k, ()))
        )
        lines += [f"the fingerprint of the {line}" for line in found]
    if lines:
        advice = f"If that is intended, renew the lock: {command}"
        if left_out := [o for o in stored["overrides"] if o not in present.overrides()]:
            advice = f"It was locked with: {shlex.join(left_out)}\n{advice}"
        raise Refused(
            "\n  ".join([f"--locked: this doesn't match {file}:", *lines]) + f"\n{advice}"
        )


def _read(file: Path, command: str) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = without_secrets_in(json.loads(file.read_bytes()))
        if stored["format"] > FORMAT:
            raise Refused(f"{file} was written by a newer Treadle. Upgrade to use it.")
        for section in ("settings", "packages", "revisions", "fingerprints"):
            stored[section] = dict(stored[section])
        stored["overrides"] = [str(line) for line in stored.get("overrides", ())]
    except FileNotFoundError:
        raise Refused(f"--locked: there is no {file}. Write it with: {command}") from None
    except (ValueError, TypeError, KeyError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise Refused(f"{file} is damaged ({problem}). Write it again: {command}") from None
    return stored


def _shown(section: dict[str, Any], key: str) -> str:
    return json.dumps(section[key], ensure_ascii=False) if key in section else "absent"


class RunLock:
    def __init__(self, job: Job) -> None:
        self._job = job

    def overrides(self) -> list[str]:
        return self._job.config.source.overrides

    def settings(self) -> dict[str, Any]:
        """With defaults, unlike a run's identity: a lock notices when an upgrade changes one."""
        tree = self._job.config.tree
        settings = flatten(tree, self._job.config.source.portable_paths)
        return {key: value for key, value in settings.items() if not is_operational(tree, key)}

    def is_default(self, key: str) -> bool:
        return key not in self._job.config.identity

    def packages(self) -> dict[str, str]:
        plugins = software.plugins(self._job.plan).values()
        return {each["package"]: each["version"] for each in plugins}

    def revisions(self) -> dict[str, str]:
        self._job.check(slots=("data", "tokenizer", "model"))
        revision = self._job.plan.model.source_revision()
        return {"model": revision} if revision else {}

    def fingerprints(self) -> dict[str, str]:
        job = Job(self._job.config)  # The caller's is still to be checked as an unprepared one.
        job.prepare_data()
        codec, prepared = job.plan.codec, job.plan.prepared
        assert codec is not None and prepared is not None
        found = {"data": prepared.fingerprint, "tokenizer": codec.fingerprint()}
        return found | ({"weights": weights} if (weights := job.plan.model.prepare(codec)) else {})
