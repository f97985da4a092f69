"""A rank's life: open the run folder, join the others, train, and say what went wrong."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping, Sequence

from treadle import tools
from treadle.errors import Refused
from treadle.plan.plan import Plan
from treadle.ranks.reporter import Reporter
from treadle.ranks.watchdog import Watchdog
from treadle.store import errors, lease
from treadle.store.folder import RunFolder

_LEAST_JOIN_SECONDS = 60
"""However short `train.timeout` is, ranks get this long to import torch and meet."""


def run_rank(folder: RunFolder) -> int:
    tools.starting.stand_by_if_asked(folder)
    # A launcher that holds the lease also reports the errors. Without one, rank 0 holds it.
    number = int(os.environ.get(lease.ENVIRONMENT, 0))
    reporter = Reporter(folder, int(os.environ.get("RANK", 0)), supervised=bool(number))
    reporter.lease = lease.Lease(folder.path, number) if number else None
    plan = None
    with contextlib.ExitStack() as cleanup:
        try:
            reporter.open_log()
            config = folder.config()
            tools.starting.set_up_process(folder, config.cache)
            plan = Plan.open(folder, config)
            tools.starting.import_for_training()
            configure_torch(plan)
            return _train(plan, folder, reporter, cleanup)
        except BaseException as error:  # A callback's `sys.exit(0)` is no success either.
            return reporter.failed(_explained(error, plan))


def _train(plan: Plan, folder: RunFolder, reporter: Reporter, cleanup: contextlib.ExitStack) -> int:
    from treadle.loop.state import Rank
    from treadle.loop.trainer import Trainer
    from treadle.ranks.peers import Peers

    join_seconds = max(plan.train.timeout, _LEAST_JOIN_SECONDS)
    watchdog = Watchdog(join_seconds, plan.train.slow_work_timeout, reporter.hung)
    watchdog.start()
    cleanup.callback(watchdog.stop)
    peers = Peers(plan.hardware.kind, timeout=plan.train.collective_timeout)
    plan = plan.replace(assumed_shape=peers.shape, assumed_hardware=plan.hardware)

    held, refusal = reporter.lease, None
    if peers.rank == 0:
        try:
            if held is None:
                held = cleanup.enter_context(lease.hold(folder.path))
                cleanup.enter_context(tools.recovery.mirrored(plan.config, held))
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

    with watchdog.unhurried():
        _refuse_differences(peers.gather((socket.gethostname(), _choices(plan))))
        peers.try_devices()
    watchdog.seconds = plan.train.timeout
    with watchdog.unhurried():
        trainer = Trainer(plan, Rank(folder, peers, held, watchdog))
    status = trainer.run()
    with watchdog.unhurried():
        trainer.saver.close()
    peers.barrier()  # A launcher may take the first exit for the end of all.
    watchdog.stop()  # Rank 0 may yet have to wait for an upload.
    return status


def _choices(plan: Plan) -> dict[str, object]:
    """What each `auto` has become, which a rank works out from its own node's hardware."""
    sizes = [plan.sized(each.global_batch, each.seq_len).micro_batch for each in plan.stretches]
    return {
        "launcher.devices": plan.hardware.kind,
        "strategy": plan.layout,
        "train.precision": plan.precision,
        "train.compile": str(plan.compile).lower(),
        "train.micro_batch": " and ".join(map(str, dict.fromkeys([plan.micro_batch, *sizes]))),
    }


def _refuse_differences(ranks: Sequence[tuple[str, Mapping[str, object]]]) -> None:
    """Given each rank's host and choices. Ranks that differ would wait in different collectives."""
    first_host, first = ranks[0]
    for key in first:
        for rank, (host, choices) in enumerate(ranks):
            if choices[key] != first[key]:
                fix = "See that all have GPUs" if key == "launcher.devices" else f"Set {key}"
                raise Refused(
                    f"{key}: `auto` became {first[key]} on rank 0 ({first_host}), but "
                    f"{choices[key]} on rank {rank} ({host}), because their hardware differs. "
                    f"{fix}, or use nodes that are alike."
                )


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
    return tools.preflight.out_of_memory(plan, error)
