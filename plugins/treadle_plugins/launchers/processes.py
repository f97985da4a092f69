"""Starts a stage's processes on this machine, and sees that they end together."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from treadle import Job

log = logging.getLogger("treadle")

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_ORDERLY = tuple(128 + number for number in STOPPING)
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

    @property
    def crashed(self) -> bool:
        """Whether it failed while it was meant to go on."""
        return self.status == 1 and not self.asked_to_stop


def run_ranks(
    command: Sequence[str],
    ranks: int,
    environment: Mapping[str, str],
    has_errors: Callable[[], object] | None = None,
) -> Outcome:
    """Run `command` once for each rank of a run that has only this machine."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch:
        shared = {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", loopback)}
        shared |= {**environment, "TREADLE_RENDEZVOUS": f"{scratch}/store"}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        own = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in map(str, range(ranks))]
        return run_processes(command, own, has_errors=has_errors)


def run_processes(
    command: Sequence[str],
    environments: Sequence[Mapping[str, str]],
    abandon: Callable[[], bool] | None = None,
    has_errors: Callable[[], object] | None = None,
) -> Outcome:
    """Run `command` in each environment. Stopping signals are passed on; a second Ctrl-C kills.

    `abandon` tells that a rank elsewhere has failed. `has_errors`, which is `Job.rank_errors`,
    tells of a rank that has recorded a failure, and may be too stuck to exit.
    """
    children: list[subprocess.Popen[bytes]] = []
    shared = {**_threads(len(environments)), **os.environ, "TREADLE_PARENT": str(os.getpid())}
    with _forwarding(children) as asked:
        try:
            # Children inherit the block, and lift it once they have their handlers.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
            try:
                for own in environments:
                    children.append(_start(command, {**shared, **own}))
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            if asked.number:  # Another thread took it before there was a child to pass it to.
                children[0].send_signal(asked.number)
            failed, codes = _wait(children, abandon, has_errors)
        finally:
            for child in children:
                child.kill()
            for child in children:
                child.wait()
    if not failed:
        return Outcome(max(c.returncode for c in children), asked_to_stop=bool(asked.number))
    if sys.stderr.isatty():
        print("\x1b[?25h", end="", file=sys.stderr)  # A killed progress bar leaves no cursor.
    if asked.at_once or -asked.number in codes.values():
        return Outcome(128 + asked.number, asked_to_stop=True)
    exits = [(int(environments[i].get("RANK", i)), code) for i, code in codes.items()]
    killed = next(((rank, _name(-code)) for rank, code in exits if code < 0), None)
    return Outcome(2 if 2 in codes.values() else 1, killed, exits, bool(asked.number))


def describe_failure(job: Job, outcome: Outcome) -> list[str]:
    """What to print when ranks have failed: each one's stack if they hung, and last the cause."""
    errors, ranks = job.rank_errors(), job.plan.world_size
    texts = [f"rank {error.rank}: " * (ranks > 1) + error.text for error in errors]
    stacks = [text for error, text in zip(errors, texts, strict=True) if error.hang][::-1]
    silent = sorted(set(range(ranks)) - {error.rank for error in errors})
    if errors and not (errors[0].follows and silent):
        return [*(stack for stack in stacks if stack != texts[0]), texts[0]]

    # Those that spoke only lost a peer, so the cause is a rank that didn't.
    rank, code = next((exit for exit in outcome.exits if exit[0] in silent), (silent[0], None))
    if code is None:
        how = "is frozen: it gave no stack (train.timeout)." if stacks else "left without a word."
    elif code < 0:
        how = f"was killed by {_name(-code)}."
        how += " The system does that when it runs out of memory." * (code == -signal.SIGKILL)
    else:
        how = f"exited with status {code}."
    if shutil.disk_usage(job.folder.path).free < 1 << 16:
        advice = "The disk is full. Make room, and the same command resumes the run."
    else:
        advice = f"Its log is {job.folder.log(rank)}"
    return [*stacks, f"rank {rank} {how} {advice}"]


def _start(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)


def _threads(processes: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return {"OMP_NUM_THREADS": str(max(1, cores // processes))} if processes > 1 else {}


def _wait(
    children: Sequence[subprocess.Popen[bytes]],
    abandon: Callable[[], bool] | None,
    has_errors: Callable[[], object] | None,
) -> tuple[bool, dict[int, int]]:
    """Whether they failed, and by index the codes of those that did, earliest first."""
    failures: dict[int, int] = {}
    # Time is counted in ticks, which stand still while the job is suspended.
    tick, ticks, since_failure, since_error = 0.05, 0, 0.0, 0.0
    while since_failure < _GRACE_SECONDS and since_error < _STUCK_SECONDS:
        codes = [child.poll() for child in children]
        failures |= {i: code for i, code in enumerate(codes) if code and code not in _ORDERLY}
        if None not in codes:
            return bool(failures), failures
        time.sleep(tick)
        ticks += 1
        if failures or since_failure or (abandon and abandon()):
            since_failure += tick
        if has_errors and ticks % 20 == 0:
            since_error = since_error + 20 * tick if has_errors() else 0
    return True, failures


def _name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


@dataclass
class _Request:
    number: int = 0
    """The first stopping signal."""
    time: float = 0.0
    at_once: bool = False


@contextlib.contextmanager
def _forwarding(children: Sequence[subprocess.Popen[bytes]]) -> Iterator[_Request]:
    asked = _Request()

    def forward(number: int, _frame: object) -> None:
        if not asked.number:
            asked.number, asked.time = number, time.monotonic()
            if number == signal.SIGINT:
                if sys.stderr.isatty():
                    print("\r\x1b[K", end="", file=sys.stderr)  # Over the bar and the echoed ^C.
                log.info("Saving, then stopping. Press Ctrl-C again to stop at once.")
        # One keypress can arrive twice: from the terminal, and from `make` or `timeout`.
        elif number == signal.SIGINT and time.monotonic() - asked.time > 1:
            asked.at_once = True
        for child in children:
            child.send_signal(signal.SIGKILL if asked.at_once else number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, forward) for n in STOPPING} if on_main_thread else {}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
