"""Feeds one Lightning logger from a thread, and remembers how far it has come."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import json
import queue
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle import RunFolder, write_json

_FORMAT = 1
_RUN_ARGUMENTS = ("run_id", "experiment_key", "version")
"""The arguments by which MLflow's, Comet's and the other loggers continue a run.

Each takes what the logger reported as its `version`.
"""
_STATUSES = {"done": "success", "failed": "failed"}
"""In Lightning's words. It calls a run that is stopped to be resumed `finished`."""


class Sender:
    """Opens the logger, sends it the rows of metrics.jsonl that it lacks, and then new ones.

    `bookmark` is a file with the logger's `version` and the last `step` that it took. The first
    problem goes to `on_problem`, and ends the sending.
    """

    def __init__(
        self,
        make_logger: functools.partial[Any],
        config: dict[str, Any],
        folder: RunFolder,
        bookmark: Path,
        on_problem: Callable[[str], None],
    ) -> None:
        self._make_logger, self._config, self._bookmark = make_logger, config, bookmark
        self._on_problem, self._has_failed = on_problem, False
        self.place = self._name = getattr(make_logger.func, "__name__", "the logger")
        # Counted now, because training appends to the file while the thread reads it.
        count = sum(1 for _ in folder.iter_metrics())
        self._recorded = itertools.islice(folder.iter_metrics(), count)
        self._new: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._status = "finished"
        self._opened = threading.Event()
        self._thread = threading.Thread(target=self._run, name="logger", daemon=True)
        self._thread.start()

    def wait_until_open(self, seconds: float) -> None:
        self._opened.wait(seconds)

    def send(self, row: dict[str, Any]) -> None:
        if not self._has_failed:
            self._new.put(row)

    def close(self, state: str, seconds: float | None) -> None:
        """`state` is the run's."""
        self._status = _STATUSES.get(state, "finished")
        self._new.put(None)
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._fail(f"{self._name} hadn't taken the last metrics after {seconds:g} seconds.")

    def _run(self) -> None:
        try:
            logger, last_step = self._open()
            self._opened.set()
            rows = itertools.chain(self._recorded, iter(self._new.get, None))
            # A run that was killed trains some steps again, which the logger already has.
            for row in itertools.dropwhile(lambda row: row["step"] <= last_step, rows):
                step = row.pop("step")
                logger.log_metrics(row, step)
                logger.save()
                self._remember(logger, step)
            logger.finalize(self._status)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            self._fail(f"{self._name} failed with {type(error).__name__}: {cause}.")
        finally:
            self._opened.set()

    def _open(self) -> tuple[Any, int]:
        """The logger, and the last step that it has, or -1."""
        from lightning.fabric.loggers.csv_logs import CSVLogger

        version, last_step = None, -1
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._bookmark.read_bytes())
            version, last_step = stored["version"], int(stored["step"])
        accepted = inspect.signature(self._make_logger).parameters
        argument = next((name for name in _RUN_ARGUMENTS if name in accepted), None)
        continued = {argument: version} if argument and version is not None else {}
        logger = self._make_logger(**continued)

        if isinstance(logger, CSVLogger):  # It begins its file anew, so it is sent every row.
            warnings.filterwarnings("ignore", "Experiment logs directory .* exists")
            last_step = -1
        if last_step < 0 or not continued:  # MLflow refuses to change a parameter that it has.
            with contextlib.suppress(NotImplementedError):
                logger.log_hyperparams(self._config)
        self._remember(logger, last_step)
        self.place = f"{self._name}, version {logger.version}"
        return logger, last_step

    def _remember(self, logger: Any, step: int) -> None:
        self._bookmark.parent.mkdir(exist_ok=True)
        reached = {"format": _FORMAT, "version": logger.version, "step": step}
        write_json(self._bookmark, reached, sync=False)

    def _fail(self, problem: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._on_problem(problem)
