"""Starts a stage's processes on this machine, and sees that they end together."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

log = logging.getLogger("treadle")

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_GRACE_SECONDS = 3.0
"""After one rank fails, how long the others get to say what they saw."""


@dataclass(frozen=True)
class Outcome:
    status: int
    """0, 1, 2, or 128 + N if the processes were asked by signal N to stop."""
    killed: tuple[int, str] | None = None
    """The rank and signal, if the failure began with a process being killed."""

    @property
    def crashed(self) -> bool:
        return self.status == 1


def run_ranks(command: Sequence[str], ranks: int, environment: Mapping[str, str]) -> Outcome:
    """Run `command` once for each rank. Stopping signals are passed on; a second Ctrl-C kills."""
    children: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="treadle-") as scratch, _forwarding(children) as seen:
        shared = {**_defaults(ranks), **os.environ, **environment}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        shared |= {"TREADLE_RENDEZVOUS": f"{scratch}/store", "TREADLE_PARENT": str(os.getpid())}
        try:
            # Children inherit the block, and lift it once they have their handlers.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
            try:
                for rank in map(str, range(ranks)):
                    own = shared | {"RANK": rank, "LOCAL_RANK": rank}
                    children.append(subprocess.Popen(command, env=own, stdin=subprocess.DEVNULL))
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            outcome = _wait(children)
        finally:
            for child in children:
                child.kill()
                child.wait()
    return Outcome(128 + seen[0]) if seen and outcome.killed else outcome


def _defaults(ranks: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    loopback = "lo" if sys.platform == "linux" else "lo0"
    threads = {"OMP_NUM_THREADS": str(max(1, cores // ranks))} if ranks > 1 else {}
    return {"GLOO_SOCKET_IFNAME": loopback, **threads}


def _wait(children: Sequence[subprocess.Popen[bytes]]) -> Outcome:
    failed_at = None
    while True:
        codes = [child.poll() for child in children]
        for rank, code in enumerate(codes):
            if code is not None and code < 0 and failed_at is None:
                return Outcome(1, (rank, signal.Signals(-code).name))
        if failed_at is None and any(code and code < 128 for code in codes):
            failed_at = time.monotonic()
        if failed_at is not None:
            if None not in codes or time.monotonic() - failed_at > _GRACE_SECONDS:
                return Outcome(2 if 2 in codes else 1)
        elif None not in codes:
            return Outcome(max(code or 0 for code in codes))
        time.sleep(0.05)


@contextlib.contextmanager
def _forwarding(children: Sequence[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    seen: list[int] = []
    first_at = 0.0

    def forward(number: int, _frame: object) -> None:
        nonlocal first_at
        # One keypress can arrive twice: from the terminal, and from `make` or `timeout`.
        impatient = number == signal.SIGINT and seen and time.monotonic() - first_at > 1
        if not seen:
            first_at = time.monotonic()
            if number == signal.SIGINT:
                log.info("Saving, then stopping. Press Ctrl-C again to stop at once.")
        seen.append(number)
        for child in children:
            child.send_signal(signal.SIGKILL if impatient else number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, forward) for n in STOPPING} if on_main_thread else {}
    try:
        yield seen
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
