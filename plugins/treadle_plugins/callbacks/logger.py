"""Mirrors a run to any of Lightning's loggers."""

from __future__ import annotations

import functools
import logging
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field

from treadle import Callback, Context, Failed, Finding, Plan, RunFolder, without_secrets
from treadle.data import digest
from treadle_plugins.callbacks.logger_sender import Sender

log = logging.getLogger("treadle")

_EXAMPLE = "{_target_: lightning.pytorch.loggers.CSVLogger, save_dir: logs}"

_Deferred: TypeAlias = functools.partial[Any] | Any
"""A partial, so that only rank 0 makes the logger. `Any` lets a type checker accept `conf(X)()`."""


def _refuse_plain_values(value: object) -> object:
    if value is not None and not isinstance(value, functools.partial):
        raise ValueError(f"it should name a class and its settings, as in {_EXAMPLE}")
    return value


@dataclass(kw_only=True)
class LightningLogger(Callback):
    """Gives the config and every metric to a Lightning logger, such as MLflow's, from rank 0.

    A resume continues the logger's run. A logger that fails or stalls doesn't hold training up.
    """

    logger: Annotated[_Deferred | None, BeforeValidator(_refuse_plain_values)] = None
    """Its class and settings: `{_target_: lightning.pytorch.loggers.CSVLogger, save_dir: logs}`."""
    wait: Annotated[float, Field(ge=0)] = 20.0
    """Seconds to wait for the logger when training starts, and again when it ends."""

    def __post_init__(self) -> None:
        self._sender: Sender | None = None

    def check(self, plan: Plan) -> Iterator[Finding]:
        from lightning.fabric.loggers.logger import Logger

        key = f"{plan.key_of(self)}.logger"
        fix = shlex.quote(f"{key}={_EXAMPLE}")
        if self.logger is None:
            yield Finding("error", key, "it names no logger.", fix)
        elif isinstance(made_by := self.logger.func, type) and not issubclass(made_by, Logger):
            yield Finding("error", key, f"{made_by.__name__} is not a Lightning logger.", fix)

    def on_start(self, ctx: Context) -> None:
        if not ctx.is_main:
            return

        def warn(problem: str) -> None:
            log.warning(
                f"{ctx.plan.key_of(self)}: {problem} Training isn't affected. To send what the "
                f"logger lacks, later: treadle sync {shlex.quote(str(ctx.folder.path))}"
            )

        self._sender = self._start(ctx.folder, ctx.plan, warn)
        with ctx.unhurried():
            self._sender.wait_until_open(self.wait)

    def on_log(self, ctx: Context) -> None:
        if self._sender:
            self._sender.send({"step": ctx.step, **ctx.metrics})

    def on_close(self, ctx: Context) -> None:
        if self._sender:
            state = "failed" if ctx.error else "done" if ctx.finished else "stopped"
            with ctx.unhurried():
                self._sender.close(state, self.wait)

    def sync(self, folder: RunFolder, plan: Plan) -> str | None:
        if self.logger is None:
            return None
        problems: list[str] = []
        sender = self._start(folder, plan, problems.append)
        sender.close(folder.state(), None)
        if problems:
            raise Failed(f"{plan.key_of(self)}: {problems[0]}")
        return sender.place

    def _start(self, folder: RunFolder, plan: Plan, on_problem: Callable[[str], None]) -> Sender:
        assert self.logger is not None
        config = {slot: dict(settings) for slot, settings in plan.config.tree.items()}
        # The logger's own settings and the environment are where a key or a token would be.
        own = config["callbacks"].pop(plan.key_of(self).removeprefix("callbacks."))
        config["launcher"].pop("env", None)
        # A logger with other settings is another destination, which is sent everything anew.
        bookmark = folder.path / "loggers" / f"{digest(_shareable(own['logger']))}.json"
        return Sender(self.logger, _shareable(config), folder, bookmark, on_problem)


def _shareable(value: Any) -> Any:
    """Without URLs' passwords. Trackers refuse keys such as `*.txt`, so such a dict is text."""
    if isinstance(value, list):
        return [_shareable(item) for item in value]
    if isinstance(value, dict) and all(re.fullmatch(r"[\w-]+", str(key)) for key in value):
        return {key: _shareable(child) for key, child in value.items()}
    return without_secrets(str(value)) if isinstance(value, str | dict) else value
