"""Starts trials as capacity come free, and watches them end."""

from __future__ import annotations

import shlex
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

from treadle.console import log
from treadle.errors import Failed
from treadle.job.job import Job
from treadle.ranks.supervisor import Supervisor
from treadle.store.folder import RunFolder
from treadle_tools import scheduled
from treadle_tools.sweeps import processes
from treadle_tools.sweeps.capacity import Capacity
from treadle_tools.sweeps.trials import Trial

_SCHEDULER_SECONDS = 5.0
"""Between questions to a scheduler about one trial."""
_FROZEN = "SIGSTOP kept it frozen for most of train.timeout, so it was woken to save and stop."


@dataclass
class _Active:
    job: Job
    process: BaseProcess | None = None
    """None while a scheduler or another command has the run."""
    launched: bool = False
    ask_at: float = 0.0
    was_frozen: bool = False


def is_under_way(folder: RunFolder) -> bool:
    try:
        return folder.is_held() or scheduled.state_of(folder) in scheduled.ACTIVE
    except Failed:
        return True  # The scheduler doesn't answer, and will be asked again.


class Runner:
    def __init__(self, capacity: Capacity, logs: Path, metric: str, total: int) -> None:
        self.capacity, self.logs, self.metric, self.total = capacity, logs, metric, total
        self._active: dict[Trial, _Active] = {}
        self._waiting: deque[Trial] = deque()
        self._ended = 0
        self._supervisor = Supervisor(self._pids)

    def run(self, trials: Sequence[Trial], suggest: Callable[[], Trial | None]) -> int:
        """Run `trials`, then what `suggest` gives. Returns the signal that stopped it, or 0."""
        self.logs.mkdir(exist_ok=True)
        settled = ("done", "pruned", "diverged")  # A trial that diverged would do so again.
        self._waiting += [t for t in trials if t.job and t.result(self.metric).state not in settled]
        self._ended = len(trials) - len(self._waiting)
        processes.get_ready()
        try:
            with self._supervisor:
                log.info(
                    f"{self.total} trials, {self._ended} of them finished before; "
                    f"{self.capacity.most} at a time. Their output goes to {self.logs}"
                )
                while True:
                    self._start_more(suggest)
                    if not any(a.process or not self._signal for a in self._active.values()):
                        break
                    time.sleep(0.05)
                    for trial in list(self._active):
                        self._watch(trial)
        finally:
            for process in filter(None, (active.process for active in self._active.values())):
                process.kill()
                process.join()
        if self._active:
            command = shlex.join(["treadle", "cancel", str(self.logs.parent)])
            log.info(f"{len(self._active)} trial(s) go on. To stop them: {command}")
        return self._signal

    @property
    def _signal(self) -> int:
        return self._supervisor.stopped_by

    def _start_more(self, suggest: Callable[[], Trial | None]) -> None:
        while not (self._signal or self.capacity.is_full()):
            if (trial := self._waiting.popleft() if self._waiting else suggest()) is None:
                return
            if (job := trial.job) is None:
                self._announce(trial)
                continue
            ranks = 0 if job.plan.launcher.submits else job.plan.world_size
            if (environment := self.capacity.take(trial, ranks)) is None:
                self._waiting.appendleft(trial)
                return
            active = self._active[trial] = _Active(job)
            if not is_under_way(job.folder):
                with self._supervisor.starting() as tie:
                    active.process = processes.start(job, environment | tie, self._log_of(job))
                active.launched = True
            verb = "Started" if active.launched else "Already under way:"
            log.info(f"{verb} {trial.result(self.metric).label}")

    def _watch(self, trial: Trial) -> None:
        active = self._active[trial]
        job, status = active.job, 0
        if active.process:
            if (code := active.process.exitcode) is None:
                assert active.process.pid is not None
                if self._supervisor.wake_frozen(active.process.pid, job.plan.train.timeout):
                    active.was_frozen = True
                return
            status, active.process = code, None
        if status == 0 and (job.plan.launcher.submits or not active.launched):
            if time.monotonic() < active.ask_at:
                return
            active.ask_at = time.monotonic() + _SCHEDULER_SECONDS
            if is_under_way(job.folder):
                return
        del self._active[trial]
        self.capacity.release(trial)
        if not job.folder.has_done(job.plan.run.stages):
            if self._signal:
                return
            if not active.launched and job.folder.state() != "failed":
                self._waiting.appendleft(trial)
                return
            trial.error = _FROZEN if active.was_frozen else self._failure(job, status)
        self._announce(trial)

    def _failure(self, job: Job, status: int) -> str:
        if status < 0:
            return f"Its process was killed by {signal.Signals(-status).name}."
        if job.folder.state() == "stopped":
            return str(job.folder.status()["message"])
        if status == 0:
            return f"It ended unfinished. See {job.folder.logs}"
        lines = self._log_of(job).read_text(errors="replace").strip().splitlines()
        return lines[-1].removeprefix("error: ") if lines else f"It ended with status {status}."

    def _announce(self, trial: Trial) -> None:
        self._ended += 1
        result = trial.result(self.metric)
        value = "" if result.value is None else f", {self.metric} {result.value:.4f}"
        log.info(f"[{self._ended}/{self.total}] {result.label}: {result.state}{value}")

    def _log_of(self, job: Job) -> Path:
        return self.logs / f"{job.folder.path.name}.log"

    def _pids(self) -> list[int]:
        return [a.process.pid for a in self._active.values() if a.process and a.process.pid]
