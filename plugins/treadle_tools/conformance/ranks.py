"""Real ranks for tests. They start at once, being forked from a server that has imported torch."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.config.resolved import Config, RecipeLike
from treadle.errors import Failed, Refused
from treadle.job.job import Job
from treadle.store.folder import RunFolder

_PRELOADED = ["treadle_tools.conformance.preload"]


def spawn(
    function: Callable[..., int | None],
    ranks: int,
    *arguments: Any,
    environment: Mapping[str, str] | None = None,
    output: Path | None = None,
    timeout: float | None = None,
) -> list[int]:
    """Call an importable function in `ranks` processes, with a rank's environment.

    Returns their exit statuses. Once one has failed, the others are given two seconds. What they
    print is added to the file `output`, if there is one. After `timeout` seconds they are killed,
    and `Failed` is raised.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch:
        shared = {
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            **os.environ,
            **(environment or {}),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "TREADLE_RENDEZVOUS": f"{scratch}/store",
        }
        environments = [shared | {"RANK": r, "LOCAL_RANK": r} for r in map(str, range(ranks))]
        processes = [
            context.Process(target=_enter, args=(function, arguments, own, Path.cwd(), output))
            for own in environments
        ]
        try:
            for process in processes:
                process.start()
            started = time.monotonic()
            while running := [p.sentinel for p in processes if p.exitcode is None]:
                failed = any(p.exitcode and p.exitcode < 128 for p in processes)
                left = timeout and max(0, started + timeout - time.monotonic())
                if not multiprocessing.connection.wait(running, 2 if failed else left):
                    if failed:
                        break
                    raise Failed(f"The ranks had not ended after {timeout:g} s.")
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
    return [process.exitcode or 0 for process in processes]


def _enter(
    function: Callable[..., int | None],
    arguments: Sequence[Any],
    environment: dict[str, str],
    cwd: Path,
    output: Path | None,
) -> None:
    import torch

    from treadle.stage import leave

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    if output is not None:
        descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    leave(function(*arguments) or 0)


def run(recipe: RecipeLike, overrides: Sequence[str] = ()) -> RunFolder:
    """Like `treadle.train` with `launcher.devices` ranks here, but quicker to start.

    It runs no stage after `train`. A run that a signal stops returns normally.
    """
    job = Job(Config.resolve(recipe, overrides))
    job.check()
    return run_job(job)


def run_job(job: Job, output: Path | None = None, timeout: float | None = None) -> RunFolder:
    """Prepare and train a job whose settings have been checked."""
    from treadle import stage

    job.prepare()
    if "train" not in job.remaining_stages():
        return job.folder
    with job.hold():
        job.record()
        statuses = spawn(
            stage.main,
            job.plan.world_size,
            ["train", str(job.folder.path)],
            environment=job.environment(),
            output=output,
            timeout=timeout,
        )
    for rank, status in enumerate(statuses):
        if -status in (signal.SIGABRT, signal.SIGSEGV):  # The others' errors only follow from it.
            name = signal.Signals(-status).name
            raise Failed(f"rank {rank} was killed by {name}. Its log is {job.folder.log(rank)}")
    if errors := job.rank_errors():
        raise (Refused if errors[0].status == 2 else Failed)(errors[0].text)
    if any(status and status < 128 for status in statuses):
        raise Failed(f"The ranks ended with {statuses}.")
    return job.folder
