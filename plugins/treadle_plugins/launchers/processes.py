"""Starts a stage's processes on this machine, and sees that they end together."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from treadle import Hardware, Job, Supervisor
from treadle_plugins.launchers import standby

_ORDERLY = tuple(128 + number for number in Supervisor.SIGNALS)
_GRACE_SECONDS = 5.0
"""After one rank fails, how long the others get to say what they saw."""
_STUCK_SECONDS = 15.0
"""How long ranks may stay after one has recorded an error, as they do to record a hang."""


@dataclass(frozen=True)
class Outcome:
    status: int
    """0, 1, 2, or 128 + N if the processes were asked by signal N to stop."""
    killed: tuple[int, str] | None = None
    """The first rank that a signal killed, and the signal."""
    exits: Sequence[tuple[int, int]] = ()
    """Each rank that failed and its exit code, earliest first. Signal N is -N."""
    asked_to_stop: bool = False
    frozen: int | None = None
    """A rank that SIGSTOP held for too long, and that was woken so that all could save."""

    @property
    def crashed(self) -> bool:
        """Whether it failed while it was meant to go on."""
        return self.status == 1 and not self.asked_to_stop

    @property
    def failed(self) -> bool:
        return self.status in (1, 2)

    @classmethod
    def of_all(cls, parts: Sequence[Outcome]) -> Outcome:
        """The outcome of a run whose ranks were started in several places."""
        return cls(
            status=max(parts, key=lambda part: (part.failed, part.status)).status,
            killed=next((part.killed for part in parts if part.killed), None),
            exits=[ending for part in parts for ending in part.exits],
            asked_to_stop=any(part.asked_to_stop for part in parts),
            frozen=next((part.frozen for part in parts if part.frozen is not None), None),
        )


def run_ranks(
    command: Sequence[str], ranks: int, environment: Mapping[str, str], job: Job | None = None
) -> Outcome:
    """Run `command` once for each rank of a run that has only this machine."""
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch:
        shared = {**environment, "TREADLE_RENDEZVOUS": f"{scratch}/store"}
        return run_processes(command, _of_local_ranks(ranks, shared), job)


def start_early(job: Job, ranks: int) -> AbstractContextManager[None]:
    """Start the processes that `run_ranks` is likely to be asked for, and hold them until it is."""
    inherited = {**_threads(ranks), **os.environ}
    additions = _of_local_ranks(ranks, job.environment())
    return standby.standing_by(job, [inherited | own for own in additions])


def _of_local_ranks(ranks: int, environment: Mapping[str, str]) -> list[dict[str, str]]:
    """What each rank adds to this process's environment."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    shared = {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", loopback), **environment}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in map(str, range(ranks))]


def run_processes(
    command: Sequence[str],
    environments: Sequence[Mapping[str, str]],
    job: Job | None = None,
    abandon: Callable[[], bool] | None = None,
) -> Outcome:
    """Run `command` in each environment. Stopping signals are passed on; a second Ctrl-C kills.

    If they are the ranks of `job`, those that are frozen or too stuck to exit are ended.
    `abandon` tells that a rank elsewhere has failed.
    """
    children: dict[int, subprocess.Popen[bytes]] = {}
    shared = {**_threads(len(environments)), **os.environ}
    with Supervisor(lambda: [c.pid for c in children.values() if c.returncode is None]) as watch:
        try:
            with watch.starting() as tie:
                for own in environments:
                    children[int(own["RANK"])] = _start(command, {**shared, **own, **tie})
            standby.dismiss(command)
            failed, codes, frozen = _wait(children, watch, job, abandon)
        finally:
            for child in children.values():
                child.kill()
            for child in children.values():
                child.wait()
    asked = bool(watch.stopped_by)
    if not failed:
        status = max(child.returncode for child in children.values())
        if status and frozen is not None and not asked:
            return Outcome(1, frozen=frozen)
        return Outcome(status, asked_to_stop=asked)
    if sys.stderr.isatty():
        print("\x1b[?25h", end="", file=sys.stderr)  # A killed progress bar leaves no cursor.
    if watch.at_once or -watch.stopped_by in codes.values():
        return Outcome(128 + watch.stopped_by, asked_to_stop=True)
    killed = next(((rank, _name(-code)) for rank, code in codes.items() if code < 0), None)
    return Outcome(2 if 2 in codes.values() else 1, killed, list(codes.items()), asked, frozen)


def describe_failure(job: Job, outcome: Outcome) -> list[str]:
    """What to print when ranks have failed: each one's stack if they hung, and last the cause."""
    errors, ranks = job.rank_errors(), job.plan.world_size
    texts = [f"rank {error.rank}: {error.text}" if ranks > 1 else error.text for error in errors]
    stacks = [text for error, text in zip(errors, texts, strict=True) if error.hang][::-1]
    if outcome.frozen is not None and len(stacks) == len(errors):
        cause = (
            f"rank {outcome.frozen} is frozen: SIGSTOP held it for most of train.timeout, so it "
            "was woken to save and stop. The same command resumes the run."
        )
        return [*stacks, cause]
    silent = sorted(set(range(ranks)) - {error.rank for error in errors})
    if ranks > 1 and not silent and all(error.hang and error.follows for error in errors):
        cause = (
            "every rank waited for the others until train.timeout. Either a link or a GPU is "
            "stuck, or the ranks called different collectives: compare their stacks above."
        )
        return [*stacks, cause]
    if errors and not (errors[0].follows and silent):
        return [*(stack for stack in stacks if stack != texts[0]), texts[0]]

    # Those that spoke only lost a peer, so the cause is a rank that didn't.
    rank, code = next((exit for exit in outcome.exits if exit[0] in silent), (silent[0], None))
    if code is None:
        how = "is frozen: it gave no stack (train.timeout)." if stacks else "left without a word."
    elif code < 0:
        how = f"was killed by {_name(-code)}."
        if code == -signal.SIGKILL:
            how += " The system does that when it runs out of memory."
    else:
        how = f"exited with status {code}."
    if shutil.disk_usage(job.folder.path).free < 1 << 16:
        advice = "The disk is full. Make room, and the same command resumes the run."
    else:
        advice = f"Its log is {job.folder.log(rank)}"
    return [*stacks, f"rank {rank} {how} {advice}"]


def _start(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    waiting = standby.release(command, environment)
    return waiting or subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)


def _threads(processes: int) -> dict[str, str]:
    """torch takes every core that it sees, whatever the other ranks or a CPU quota leave it."""
    cores = Hardware.host_cores()
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else cores
    if processes == 1 and cores == visible:
        return {}
    return {"OMP_NUM_THREADS": str(max(1, cores // processes))}


def _wait(
    children: Mapping[int, subprocess.Popen[bytes]],
    supervisor: Supervisor,
    job: Job | None,
    abandon: Callable[[], bool] | None,
) -> tuple[bool, dict[int, int], int | None]:
    """Whether they failed, the codes of the ranks that did, earliest first, and any frozen rank."""
    failures: dict[int, int] = {}
    frozen = None
    # Time is counted in ticks, which stand still while the job is suspended.
    tick, ticks, since_failure, since_error = 0.05, 0, 0.0, 0.0
    while since_failure < _GRACE_SECONDS and since_error < _STUCK_SECONDS:
        codes = {rank: child.poll() for rank, child in children.items()}
        failures |= {rank: code for rank, code in codes.items() if code and code not in _ORDERLY}
        if None not in codes.values():
            return bool(failures), failures, frozen
        time.sleep(tick)
        ticks += 1
        if failures or since_failure or (abandon and abandon()):
            since_failure += tick
        if job and ticks % 4 == 0:
            for rank, child in children.items():
                if supervisor.wake_frozen(child.pid, job.plan.train.timeout):
                    frozen = rank
        if job and ticks % 20 == 0:
            since_error = since_error + 20 * tick if job.rank_errors() else 0
    return True, failures, frozen


def _name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
