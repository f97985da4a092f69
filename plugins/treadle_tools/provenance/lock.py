"""A lock file: what a recipe resolved to, to check in beside it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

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


def file_for(recipe: str) -> Path:
    """Beside a recipe file. For a recipe that is found by name, in the working directory."""
    if Path(recipe).is_file():
        return Path(recipe).with_suffix(".lock")
    return Path(f"{recipe.rpartition(':')[2]}.lock")


def write(job: Job, recipe: str) -> Path:
    """This prepares the data, to know its fingerprint, but asks nothing of this machine's GPUs."""
    job.check(slots=("data", "tokenizer", "model"))
    record = {"format": FORMAT, "overrides": job.config.source.overrides}
    record |= {"settings": _settings(job), "packages": _packages(job)}
    record |= {"revisions": _revisions(job), "fingerprints": _fingerprints(job)}
    write_json(file := file_for(recipe), record)
    return file


def enforce(job: Job, recipe: str, swept: Sequence[str] = ()) -> None:
    """Refuse unless `job` matches its recipe's lock in all but the `swept` keys."""
    file = file_for(recipe)
    command = shlex.join(
        ["treadle", "lock", recipe, *(() if swept else job.config.source.overrides)]
    )
    stored = _read(file, command)

    def compare(section: str, now: dict[str, Any], is_free: Callable[[str], bool]) -> list[str]:
        then = stored[section]
        keys = [k for k in dict.fromkeys([*then, *now]) if not is_free(k)]
        changed = [k for k in keys if (k in then, then.get(k)) != (k in now, now.get(k))]
        return [f"{k}: {_shown(then, k)} in the lock, {_shown(now, k)} now" for k in changed]

    def is_swept(*slots: str) -> bool:
        return any(is_under(key, slots) for key in swept)

    packages = _packages(job)
    both = packages.keys() & stored["packages"].keys()

    def is_free_setting(key: str) -> bool:
        # A setting that is newer than the lock means, at its default, what was locked.
        is_new = key not in stored["settings"] and key not in job.config.identity
        return is_under(key, swept) or is_new

    lines = compare("settings", _settings(job), is_free_setting)
    lines += [f"the package {x}" for x in compare("packages", packages, lambda k: k not in both)]
    if not lines:  # Only now, because these may download and tokenize.
        job.check(slots=("data", "tokenizer", "model"))
        lines += [f"the revision of {x}" for x in compare("revisions", _revisions(job), is_swept)]
    if not lines:
        found = compare("fingerprints", _fingerprints(job), lambda k: is_swept(*_INPUTS.get(k, ())))
        lines += [f"the fingerprint of the {line}" for line in found]
    if lines:
        advice = f"If that is intended, renew the lock: {command}"
        if left_out := [o for o in stored["overrides"] if o not in job.config.source.overrides]:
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


def _settings(job: Job) -> dict[str, Any]:
    """With defaults, unlike a run's identity: a lock should notice when an upgrade changes one."""
    tree = job.config.tree
    settings = flatten(tree, job.config.source.portable_paths)
    return {key: value for key, value in settings.items() if not is_operational(tree, key)}


def _packages(job: Job) -> dict[str, str]:
    return {each["package"]: each["version"] for each in software.plugins(job.plan).values()}


def _revisions(job: Job) -> dict[str, str]:
    revision = job.plan.model.source_revision()
    return {"model": revision} if revision else {}


def _fingerprints(job: Job) -> dict[str, str]:
    job = Job(job.config)  # The caller's is still to be checked as one that isn't prepared.
    job.prepare_data()
    codec, prepared = job.plan.codec, job.plan.prepared
    assert codec is not None and prepared is not None
    found = {"data": prepared.fingerprint, "tokenizer": codec.fingerprint()}
    return found | ({"weights": weights} if (weights := job.plan.model.prepare(codec)) else {})
