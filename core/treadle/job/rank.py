"""A rank's life: open the run folder, join the others, train, and say what went wrong."""

from __future__ import annotations

import contextlib
import os

from treadle.errors import Refused
from treadle.plan.plan import Plan
from treadle.plan.preflight import preflight
from treadle.ranks.reporter import Reporter
from treadle.ranks.watchdog import Watchdog
from treadle.store import errors, lease
from treadle.store.folder import RunFolder

_LEAST_JOIN_SECONDS = 60
"""However short `train.timeout` is, ranks get this long to import torch and meet."""


def run_rank(folder: RunFolder) -> int:
    # A launcher that holds the lease also reports the errors. Without one, rank 0 holds it.
    number = int(os.environ.get(lease.ENVIRONMENT, 0))
    reporter = Reporter(folder, int(os.environ.get("RANK", 0)), supervised=bool(number))
    reporter.lease = lease.Lease(folder.path, number) if number else None
    plan = None
    with contextlib.ExitStack() as cleanup:
        try:
            reporter.open_log()
            plan = open_plan(folder)
            configure_torch(plan)
            return _train(plan, folder, reporter, cleanup)
        except BaseException as error:  # A callback's `sys.exit(0)` is no success either.
            return reporter.failed(_explained(error, plan))


def _train(plan: Plan, folder: RunFolder, reporter: Reporter, cleanup: contextlib.ExitStack) -> int:
    from treadle.loop.state import Rank
    from treadle.loop.trainer import Trainer
    from treadle.ranks.peers import Peers

    def on_hang(stack: str, is_waiting: bool) -> None:
        reporter.hung(watchdog.seconds, stack, is_waiting)

    watchdog = Watchdog(max(plan.train.timeout, _LEAST_JOIN_SECONDS), on_hang)
    watchdog.start()
    cleanup.callback(watchdog.stop)
    peers = Peers(plan.hardware.kind)
    plan = plan.replace(assumed_shape=peers.shape, assumed_hardware=plan.hardware)

    held, refusal = reporter.lease, None
    if peers.rank == 0:
        try:
            held = held or cleanup.enter_context(lease.hold(folder.path))
            held.check()
            errors.clear(folder)
        except Refused as error:
            refusal = str(error)
    number, refusal = peers.from_main((held.number if held else 0, refusal))
    if refusal:
        raise Refused(refusal)
    reporter.lease = held = lease.Lease(folder.path, number)
    watchdog.connect(reporter.board, errors.stack_file(folder, peers.rank))
    cleanup.callback(reporter.tidy)

    watchdog.seconds = plan.train.timeout
    peers.try_devices()
    with watchdog.excused():
        trainer = Trainer(plan, Rank(folder, peers, held, watchdog))
    status = trainer.run()
    with watchdog.excused():
        trainer.saver.close()
    peers.barrier()  # A launcher may take the first exit for the end of all.
    return status


def open_plan(folder: RunFolder) -> Plan:
    """The run's plan, once the variables that torch reads at its import are set."""
    config = folder.config()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(config.cache / "compiled"))
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    return Plan.open(folder, config)


def configure_torch(plan: Plan) -> None:
    import torch

    if plan.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _explained(error: BaseException, plan: Plan | None) -> BaseException:
    if type(error).__name__ != "OutOfMemoryError" or plan is None:
        return error
    assert isinstance(error, Exception)
    return preflight().out_of_memory(plan, error)
