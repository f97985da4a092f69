"""Finds a plugin's trials, and runs its kind's checks on each."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import shutil
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer
from hydra_zen import get_target

import treadle
from treadle.config import registry
from treadle.config.recipe import ChainOfRuns, Recipe, conf
from treadle.config.schema import CONTRACTS
from treadle.contracts.component import Component
from treadle.errors import Refused, TreadleError, did_you_mean
from treadle_tools.conformance.bench import CALLBACK, Bench
from treadle_tools.conformance.report import Report, Result, Verdict
from treadle_tools.conformance.trial import Trial

_OURS = (f"{Path(treadle.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_LIBRARIES = tuple(Path(sysconfig.get_path("purelib"), n).as_posix() for n in ("torch", "numpy"))


def plugins_of(distribution: str) -> list[str]:
    """The plugins of an installed package, each as `kind/package:name`. This imports none."""
    return [plugin.address for plugin in registry.of_package(distribution)]


def check_plugin(plugin: str | Trial, overrides: Sequence[str] = ()) -> Report:
    """Run the conformance kit on a `Trial`, or on an installed plugin with its package's trials.

    A name is `NAME`, `package:NAME` or `kind/package:NAME`. All runs are on the CPU. `overrides`
    are added to each trial's.
    """
    if isinstance(plugin, Trial):
        target = _target_of(plugin)
        kind = _kind_of(target)
        label = f"{kind} {getattr(target, '__name__', '')}".strip()
        return Report(label, list(_results(plugin, kind, overrides, given=True)))

    found, *others = registry.search(plugin)
    if others:
        choices = " or ".join(each.address for each in (found, *others))
        raise Refused(f"More than one plugin is called '{plugin}'. Write {choices}.")
    label = f"{found.kind} {found.qualified_name}"
    try:
        target = found.load()
        given = [t for t in _trials_of(found.package) if _target_of(t) is target]
        trials = given or [Trial(conf(target)() if found.kind in CONTRACTS else target)]
    except Exception as error:
        return Report(label, [Result("loads", "failed", _explained(error))])
    results: list[Result] = []
    for number, trial in enumerate(trials, 1):
        suffix = f" (trial {number})" if len(trials) > 1 else ""
        for result in _results(trial, found.kind, overrides, bool(given)):
            results.append(dataclasses.replace(result, check=result.check + suffix))
    return Report(label, results)


def unregistered(package: str) -> list[str]:
    """A sentence on each component that a package has a trial of, but no entry point for."""
    try:
        targets = [t for t in map(_target_of, _trials_of(package)) if isinstance(t, type)]
    except Exception:  # Each plugin's report says why.
        return []
    return [
        f"{target.__name__} has a trial but wasn't tested, as no entry point in the group "
        f"'{registry.group_of(kind)}' names it. Add one to pyproject.toml, and install again."
        for target in dict.fromkeys(targets)
        for kind, contract in CONTRACTS.items()
        if issubclass(target, contract) and registry.plugin_of(target, kind) is None
    ]


def checks_of(kind: str) -> dict[str, Callable[[Bench], None]]:
    """By name. If the first fails, the others can't run."""
    module = registry.group_of(kind).replace("treadle.", "treadle_tools.conformance.checks.")
    checks = importlib.import_module(module).CHECKS
    return {check.__name__.replace("_", " "): check for check in checks}


def _results(trial: Trial, kind: str, overrides: Sequence[str], given: bool) -> Iterator[Result]:
    checks = checks_of(kind)
    if unknown := trial.skip.keys() - checks.keys():
        name = min(unknown)
        raise Refused(f"Trial.skip: no check is called '{name}'. {did_you_mean(name, checks)}")
    first = next(iter(checks))
    with tempfile.TemporaryDirectory(prefix="treadle-kit-", ignore_cleanup_errors=True) as scratch:
        bench = Bench(trial, kind, _target_of(trial), Path(scratch))
        bench.overrides += overrides
        own = "" if kind == "recipe" else f"{bench.slot}."
        bench.given = given or any(line.lstrip("+").startswith(own) for line in overrides)
        for name, check in checks.items():
            if name in trial.skip:
                result = Result(name, "skipped", trial.skip[name])
            elif first in bench.failed:
                result = Result(name, "skipped", f"'{first}' failed.")
            else:
                result = _result(name, check, bench)
            if result.outcome == "failed":
                bench.failed.add(name)
                if name == first and not bench.given and kind not in ("stage", "command"):
                    key = f"callbacks.{CALLBACK}" if kind == "callback" else bench.slot
                    hint = f"\nIt was tried with its defaults. Add a Trial, or overrides of {key}."
                    result = dataclasses.replace(result, message=result.message + hint)
            yield result


def _result(name: str, check: Callable[[Bench], None], bench: Bench) -> Result:
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            check(bench)
    except Verdict as verdict:
        return Result(name, verdict.outcome, _shortened(str(verdict)))
    except (Exception, SystemExit) as error:
        return Result(name, "failed", _explained(error))
    return Result(name, "passed")


def _explained(error: BaseException) -> str:
    """The message, and the deepest place outside the core and torch."""
    if isinstance(error, TreadleError):
        return _shortened(str(error))
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith((*_OURS, "<", *_LIBRARIES))]
    frame = (own or frames)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def _shortened(text: str) -> str:
    """Without the frames of a rank's traceback that lie in the core or in torch."""
    kept, hidden = [], False
    for line in text.splitlines():
        if line.startswith('  File "'):
            hidden = line[8:].startswith((*_OURS, *_LIBRARIES))
        if not (hidden and line.startswith("  ")):
            kept.append(line)
    return "\n".join(kept)


@functools.cache
def _trials_of(package: str) -> list[Trial]:
    folder = Path(tempfile.mkdtemp(prefix="treadle-trials-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    trials = []
    for index, plugin in enumerate(registry.plugins("trial")):
        if plugin.package == package:
            (folder / str(index)).mkdir()
            trials += plugin.load()(folder / str(index))
    return trials


def _target_of(trial: Trial) -> Any:
    subject: Any = trial.subject
    if hasattr(subject, "_target_"):
        return get_target(subject)
    return type(subject) if isinstance(subject, Component) else subject


def _kind_of(target: object) -> str:
    if isinstance(target, Recipe | ChainOfRuns):
        return "recipe"
    if inspect.isfunction(target) or isinstance(target, typer.Typer):
        return "command"
    for kind, contract in CONTRACTS.items():
        if isinstance(target, type) and issubclass(target, contract):
            return kind
    raise Refused(f"{target!r} is neither a recipe, a command nor one of Treadle's components.")
