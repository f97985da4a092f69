"""Each trial's process, forked from a server that has done the slow imports once."""

from __future__ import annotations

import dataclasses
import gc
import multiprocessing
import os
import signal
import sys
import types
from collections.abc import Mapping
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path

from treadle import parent, stage
from treadle.config import registry, sources
from treadle.config.resolved import Config
from treadle.config.tree import PLUGIN
from treadle.console import log, show_messages
from treadle.errors import TreadleError
from treadle.job.job import Job
from treadle.ranks import signals
from treadle_tools.api.train import launch

_PRELOADED = ["torch.distributed.fsdp", "torch._dynamo", "treadle.loop.trainer", __name__]


def get_ready() -> None:
    """Before `start`: multiprocessing unblocks signals when it starts this helper."""
    resource_tracker.ensure_running()


def start(job: Job, environment: Mapping[str, str], log_file: Path) -> BaseProcess:
    """Do what `treadle train` would, printing to `log_file`.

    Call it inside `Supervisor.starting`. The server then keeps the stopping signals blocked, and
    outlives one that is sent to the whole group.
    """
    context = multiprocessing.get_context("forkserver")
    homes = {type(component).__module__ for _, component in job.plan.components()}
    installed = {p.entry_point.module for kind in registry.KINDS for p in registry.plugins(kind)}
    context.set_forkserver_preload([*_PRELOADED, *sorted(homes & installed)])
    plain = dataclasses.replace(job.config)  # Without what it has built, which may not pickle.
    process = context.Process(target=_enter, args=(plain, {**os.environ, **environment}, log_file))
    # Or multiprocessing would run the script that called `treadle.sweep` again in each trial.
    script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = script
    return process


def _enter(config: Config, environment: dict[str, str], log_file: Path) -> None:
    gc.freeze()  # Or the first collection would copy every page of the server's.
    descriptor = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.clear()
    os.environ.update(environment)
    parent.die_with_supervisor()
    show_messages()
    try:
        signals.unblock()
        if config.sources_in is not None:
            sources.use(config.source, config.sources_in)
        job = Job(config)
        status = _train_here(job) if _is_one_cpu_process(job) else launch(job)
    except TreadleError as error:
        log.error(str(error))
        status = error.exit_status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    stage.leave(status)


def _is_one_cpu_process(job: Job) -> bool:
    """Whether the default launcher would do no more than start one rank and wait for it."""
    plan, tree = job.plan, job.config.tree
    return (
        tree["launcher"].get(PLUGIN) == registry.default_for("launcher", tree)
        and not (plan.launcher.restarts or plan.launcher.env)
        and (plan.hardware.kind, plan.world_size) == ("cpu", 1)
        and job.remaining_stages() == ["train"]
    )


def _train_here(job: Job) -> int:
    """Be that rank, which saves the seconds that a fresh one spends on imports."""
    import torch

    job.prepare()
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        torch.set_num_threads(int(threads))
    with job.hold():
        job.record()
        os.environ.update(job.environment(), RANK="0", LOCAL_RANK="0")
        os.environ.update(WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        status = stage.main(["train", str(job.folder.path)])
        for error in job.rank_errors():
            log.error(error.text)
            job.mark_failed(error.text.splitlines()[-1])
    return status
