"""A rank's life: open the run folder, join the others, train, and say what went wrong."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import sys
import time

from treadle.console import log
from treadle.errors import Refused
from treadle.loop.watchdog import Watchdog
from treadle.plan import Plan
from treadle.runs import errors, lease
from treadle.runs.errors import RankError
from treadle.runs.folder import RunFolder

_JOIN_SECONDS = 1800
"""How long ranks wait for each other to start, which on a cluster includes pulling images."""


def run_rank(folder: RunFolder) -> int:
    rank = int(os.environ.get("RANK", 0))
    supervised = lease.ENVIRONMENT in os.environ  # If so, the launcher reports errors.

    def report(error: RankError) -> None:
        if not (error.save(folder) and supervised) or rank:
            log.error(f"rank {rank}: {error.text}")
        elif file_handler:
            file_handler.emit(logging.makeLogRecord({"msg": error.text, "args": ()}))
        if rank == 0 and not supervised and held:
            with contextlib.suppress(OSError):
                folder.update_status(state="failed", message=error.text.splitlines()[-1])

    def on_hang(stack: str) -> None:
        text = f"No progress for {watchdog.seconds:g} s (train.timeout). This rank was at:\n{stack}"
        report(RankError(rank, time.time(), 1, text.rstrip(), hang=True))
        time.sleep(min(watchdog.seconds / 4, 2) + 0.5)  # For the others to record their stacks.
        os._exit(1)

    file_handler = _log_to_file(folder, rank, redirect=rank > 0 and supervised)
    held = None
    watchdog = Watchdog(_JOIN_SECONDS, folder.logs / ".busy", on_hang)
    with contextlib.ExitStack() as stack:
        try:
            plan = open_plan(folder)
            configure_torch(plan)
            from treadle.loop.peers import Peers
            from treadle.loop.trainer import Trainer

            peers = Peers(plan.hardware.kind)
            plan = plan.replace(assumed_shape=peers.shape, assumed_hardware=plan.hardware)
            number = int(os.environ.get(lease.ENVIRONMENT, 0))
            if not supervised and rank == 0:
                number = stack.enter_context(lease.hold(folder.path)).number
                errors.clear(folder)
            held = lease.Lease(folder.path, peers.gather(number)[0])
            with watchdog.excused():
                watchdog.seconds = plan.train.timeout
                trainer = Trainer(plan, folder, peers, held, watchdog)
            status = trainer.run()
            with watchdog.excused():
                peers.gather(None)  # A launcher may take the first exit for the end of all.
            return status
        except lease.Replaced as error:
            print(error, file=sys.__stderr__ if rank == 0 else open(os.devnull, "w"))  # noqa: PTH123, SIM115
            return error.exit_status
        except Exception as error:
            failure = RankError.of(rank, _explained(error, locals().get("plan")))
            if held is None or not held.is_replaced():
                report(failure)
            return failure.status


def open_plan(folder: RunFolder) -> Plan:
    """The plan of a run whose data is prepared, for the hardware of this machine."""
    from treadle.hardware import Hardware

    config = folder.config()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(config.cache / "compiled"))
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if (prepared := folder.prepared()) is None:
        raise Refused(f"The data for {folder.path} has not been prepared.")
    plan = Plan.of(config, prepared=prepared, assumed_hardware=Hardware.detect())
    return plan.replace(codec=plan.tokenizer.load(folder.tokenizer))


def configure_torch(plan: Plan) -> None:
    import torch

    if plan.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _explained(error: Exception, plan: Plan | None) -> Exception:
    if type(error).__name__ != "OutOfMemoryError" or plan is None:
        return error
    from treadle.preflight.fit import out_of_memory

    return out_of_memory(plan, error)


def _log_to_file(folder: RunFolder, rank: int, redirect: bool) -> logging.Handler | None:
    """Rank 0 keeps the terminal. With `redirect`, all that this rank prints goes to its log."""
    folder.logs.mkdir(parents=True, exist_ok=True)
    if redirect:
        descriptor = os.open(folder.log(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        faulthandler.enable(descriptor)
        return None
    handler = logging.FileHandler(folder.log(rank), encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    assert handler.stream is not None
    faulthandler.enable(handler.stream)
    return handler
