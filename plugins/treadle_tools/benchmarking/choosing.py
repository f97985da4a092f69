"""From what users call tasks to the tasks themselves."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from treadle import tools
from treadle.config import registry
from treadle.config.build import build
from treadle.config.overrides import Overrides, as_lines, read
from treadle.config.schema import Type, signature_of
from treadle.config.tree import PLUGIN, Node, plain, target_of
from treadle.contracts.task import Task
from treadle.errors import Refused, did_you_mean

TaskLike: TypeAlias = Task | str | os.PathLike[str]
Tasks: TypeAlias = TaskLike | Sequence[TaskLike] | Mapping[str, TaskLike]

_TASK = Type(Task)
_OVERRIDE = re.compile(r"\+{0,2}task\.(?:([^=]+)\.)?(\w+)=(.*)", re.DOTALL)
_PACKED = (".gz", ".zst", ".bz2", ".xz", ".zip")


@dataclass(frozen=True)
class _Setting:
    task: str | None
    """None for every task that has such a setting."""
    name: str
    text: str


def find_tasks(tasks: Tasks, overrides: Overrides = ()) -> dict[str, Task]:
    """Tasks by name, from files, the names of plugins or of lm-eval's tasks, or `Task`s.

    The override `task.KEY=VALUE` is for each task with such a setting, and `task.NAME.KEY=VALUE`
    for one. A file's fields decide which plugin reads it, unless `task.kind` names one.
    """
    named = by_name(tasks)
    settings = sorted(map(_parsed, as_lines(overrides)), key=lambda each: each.task is not None)
    for setting in settings:
        if setting.task is not None and setting.task not in named:
            hint = did_you_mean(setting.task, named)
            raise Refused(f"task.{setting.task}: no task has this name. {hint}")
    found, unused, known = {}, set(settings), {"kind"}
    for name, given in named.items():
        own = [setting for setting in settings if setting.task in (None, name)]
        texts = {setting.name: setting.text for setting in own}
        if isinstance(given, Task) and not texts:
            found[name] = given
            continue
        node = _node(given, texts)
        target = target_of(node, _TASK)
        assert target is not None
        signature = signature_of(target)
        for key in texts.keys() & signature.settings.keys():
            expected, label = signature.type_of(key), f"task.{key}"
            node[key] = plain(read(texts[key], expected, label), expected, Path.cwd(), label)
        found[name] = build(node, _TASK, "task")[0]
        unused -= {each for each in own if each.name in (*signature.settings, "kind")}
        known |= signature.settings.keys()
    for setting in unused:
        hint = did_you_mean(setting.name, known)
        raise Refused(f"task.{setting.name}: no task here has such a setting. {hint}")
    return found


def by_name(tasks: Tasks) -> dict[str, TaskLike]:
    if isinstance(tasks, Mapping):
        return dict(tasks)
    named: dict[str, TaskLike] = {}
    listed: Any = tasks if isinstance(tasks, list | tuple) else [tasks]
    for task in listed:
        if (name := _name_of(task)) in named:
            raise Refused(f"--task: two are called '{name}'. Give each file a name of its own.")
        named[name] = task
    return named


def _name_of(task: Any) -> str:
    if not isinstance(task, str | os.PathLike):
        task = getattr(task, "path", None) or getattr(task, "name", None) or type(task).__name__
    path = Path(task)
    if not _is_path(task):
        return path.name
    return (Path(path.stem) if path.suffix.lower() in _PACKED else path).stem or path.name


def _is_path(task: str | os.PathLike[str]) -> bool:
    """Some of lm-eval's names have a dot, as `belebele_1.0` might, but none has an extension."""
    text = os.fspath(task)
    return os.path.lexists(text) or re.search(r"/|\.[A-Za-z][A-Za-z2]{1,8}$", text) is not None


def _parsed(line: str) -> _Setting:
    if not (found := _OVERRIDE.fullmatch(line)):
        raise Refused(f"'{line}' is no setting of a task. Write task.KEY=VALUE, as task.shots=5.")
    return _Setting(*found.groups())


def _node(given: Any, texts: Mapping[str, str]) -> Node:
    if not isinstance(given, str | os.PathLike):
        return dict(plain(given, _TASK, Path.cwd(), "task"))
    text = os.fspath(given)
    if not _is_path(text):
        if ":" in text or any(plugin.name == text for plugin in registry.plugins("task")):
            return {PLUGIN: text}
        return {PLUGIN: "treadle:lm_eval", "name": text}
    path = str(Path(text).expanduser().absolute())
    if "kind" in texts:
        return {PLUGIN: texts["kind"], "path": path}
    return {PLUGIN: f"treadle:{tools.load('task_kind')(path, texts)}", "path": path}
