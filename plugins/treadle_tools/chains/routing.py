"""Deals a chain's overrides out: to its inputs, to one step, or to every training step."""

from __future__ import annotations

import logging
import re
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle.config.overrides import read
from treadle.config.recipe import Recipe
from treadle.config.schema import REQUIRED, signature_of
from treadle.config.tree import SLOTS, plain
from treadle.console import log
from treadle.errors import Refused, TreadleError, did_you_mean
from treadle_tools.chains.steps import Step, Train, Work

_LINE = re.compile(r"([+~]*)([^=\s]+?)(?:=(.*))?", re.DOTALL)
_SHARED = r"launcher\b|run\.(?:dir|root|cache)\b"
_SLOT = f"(?:{'|'.join(SLOTS)}|task)"
# A key that begins a line and is followed by a colon, or one anywhere that is given a value.
_KEY = re.compile(
    rf"^(?={_SLOT}(?:\.[\w-]+)*: )|(?<![\w./-])(?!{_SHARED})(?={_SLOT}(?:\.[\w-]+)*=)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Line:
    """An override, and the folder that its paths are relative to."""

    sign: str
    key: str
    text: str | None
    folder: Path

    @classmethod
    def parse(cls, line: str, folder: Path) -> Line:
        match = _LINE.fullmatch(line)
        if line.startswith("-"):
            raise Refused(f"No option {line}: see --help. Settings are written KEY=VALUE.")
        if not match or (match[3] is None and match[1] != "~"):
            raise Refused(f"'{line}' is not an override. Write KEY=VALUE or STEP.KEY=VALUE.")
        return cls(match[1], match[2], None if match[1] == "~" else match[3], folder)

    @property
    def head(self) -> str:
        return self.key.partition(".")[0]

    def within_step(self) -> Line:
        return replace(self, key=self.key.partition(".")[2])

    def __str__(self) -> str:
        return f"{self.sign}{self.key}" + ("" if self.text is None else f"={self.text}")


def with_step(text: str, step: str) -> str:
    """A run's message with its keys as the chain's command line needs them: `tune.data.paths`."""
    return _KEY.sub(f"{step}.", text)


@contextmanager
def in_step(step: str) -> Iterator[None]:
    """Errors and warnings in here name the step, so that their advice changes no other."""

    def name_keys(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            record.msg, record.args = with_step(record.getMessage(), step), None
        return True

    log.addFilter(name_keys)
    try:
        yield
    except TreadleError as error:
        text = with_step(str(error), step)
        error.args = (text if text.startswith(f"{step}.") else f"{step}: {text}",)
        raise
    finally:
        log.removeFilter(name_keys)


def settings_from(target: Callable[..., Any], lines: Sequence[Line], prefix: str = "") -> Any:
    """What `lines` give for `target`'s parameters, not yet validated. `~KEY` gives REQUIRED."""
    known, values = signature_of(target).settings, {}
    for line in lines:
        key = prefix + line.key
        if line.key not in known:
            raise Refused(f"{key}: no such key. {did_you_mean(line.key, known)}")
        expected = known[line.key].type
        if line.text is None:
            values[line.key] = REQUIRED
        else:
            values[line.key] = plain(read(line.text, expected, key), expected, line.folder, key)
    return values


def validated(target: Callable[..., Any], values: Mapping[str, Any], prefix: str = "") -> Any:
    """The arguments for `target`, as plain values of the types that it declares."""
    arguments = {}
    for name, setting in signature_of(target).settings.items():
        key = prefix + name
        if (value := values.get(name, REQUIRED)) is not REQUIRED:
            valid = setting.type.validate(value, key)
            arguments[name] = plain(valid, setting.type, None, key)
        elif setting.default is REQUIRED:
            raise Refused(f"{key} is required ({setting.type}). Add {key}=VALUE.")
    return arguments


def steps_from(function: Callable[..., Any], inputs: Mapping[str, Any]) -> dict[str, Step]:
    """Call a chain's function, and check what it returns."""
    try:
        steps = function(**inputs)
    except Refused:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = frames[min(1, len(frames) - 1)]
        place = f"{own.filename}, line {own.lineno}"
        raise Refused(f"{place}: {type(error).__name__}: {error}") from None
    if not isinstance(steps, Mapping) or not steps:
        raise Refused(f"The chain's function must return a dict of steps, not {steps!r}.")
    for name, step in steps.items():
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", str(name)):
            raise Refused(f"{name!r} can't name a step. Use up to 40 of a-z, 0-9 and _.")
        if name in SLOTS:
            raise Refused(f"{name}: that is a section of a recipe. Give the step another name.")
        recipe = step.recipe if isinstance(step, Train) else step
        if not (isinstance(recipe, Recipe) or isinstance(step, Work)):
            raise Refused(
                f"{name}: a step is a Recipe, Chain.Train(recipe), Chain.Merge, Chain.Evaluate or "
                f"Chain.Export, and not {recipe!r}."
            )
    return dict(steps)


def refuse_strays(lines: Sequence[Line], steps: Collection[str], inputs: Collection[str]) -> None:
    for line in lines:
        if line.key in steps and line.text is not None:
            raise Refused(f"{line.key} is a step, not a key. Write {line.key}.KEY=VALUE.")
        if line.head not in steps and line.head not in SLOTS:
            hint = did_you_mean(line.head, [*steps, *inputs, *SLOTS])
            raise Refused(f"{line.key}: the chain has no such step, input or section. {hint}")


def lines_for(step: str, lines: Sequence[Line], is_training: bool) -> list[Line]:
    """Those that reach a step, in order, and without its name."""
    found = []
    for line in lines:
        if line.head == step and line.key != step:
            found.append(line.within_step())
        elif is_training and line.head in SLOTS:
            found.append(line)
    return found
