"""Real ranks for tests, forked from a server that has imported torch once, so they start at once."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.config.resolved import Config, RecipeLike
from treadle.errors import Failed, Refused
from treadle.job import Job
from treadle.runs.folder import RunFolder

_PRELOADED = ["torch.distributed.fsdp", "treadle.loop.trainer", "treadle.config.resolved"]


def spawn(
    function: Callable[..., int | None],
    ranks: int,
    *arguments: Any,
    environment: Mapping[str, str] | None = None,
) -> list[int]:
    """Call an importable function in `ranks` processes, with a rank's environment.

    Returns their exit statuses. Once one has failed, the others are given two seconds.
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
        processes = [
            context.Process(
                target=_enter,
                args=(
                    function,
                    arguments,
                    shared | {"RANK": rank, "LOCAL_RANK": rank},
                    os.getcwd(),
                ),  # noqa: PTH109
            )
            for rank in map(str, range(ranks))
        ]
        try:
            for process in processes:
                process.start()
            while running := [p.sentinel for p in processes if p.exitcode is None]:
                failed = any(p.exitcode and p.exitcode < 128 for p in processes)
                if not multiprocessing.connection.wait(running, 2 if failed else None):
                    break
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
    return [process.exitcode or 0 for process in processes]


def _enter(
    function: Callable[..., int | None], arguments: Sequence[Any], env: dict[str, str], cwd: str
) -> None:
    import torch

    from treadle.stage import leave

    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    torch.set_num_threads(1)
    leave(function(*arguments) or 0)


def run(recipe: RecipeLike, overrides: Sequence[str] = ()) -> RunFolder:
    """Like `treadle.train` with `launcher.devices` ranks here, but quicker to start.

    It runs no stage after `train`. A run that a signal stops returns normally.
    """
    from treadle import stage

    job = Job(Config.resolve(recipe, overrides))
    job.check()
    job.prepare()
    if "train" not in job.remaining_stages():
        return job.folder
    with job.hold():
        job.record()
        arguments = ["train", str(job.folder.path)]
        statuses = spawn(stage.main, job.plan.world_size, arguments, environment=job.environment())
    if errors := job.rank_errors():
        raise (Refused if errors[0].status == 2 else Failed)(errors[0].text)
    if any(status and status < 128 for status in statuses):
        raise Failed(f"The ranks ended with {statuses}.")
    return job.folder
