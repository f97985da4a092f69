"""Signals that ask a rank to save and leave. This imports nothing slow."""

import ctypes
import os
import signal
import sys
import threading
import time

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
PARENT = "TREADLE_PARENT"
"""The id of a launcher process that its ranks must not outlive."""

_received: list[int] = []


def install() -> None:
    for number in STOPPING:
        signal.signal(number, lambda number, _frame: _received.append(number))


def unblock() -> None:
    """A launcher may block them, so that none arrives before Python has a handler for it."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)


def received() -> int:
    """The first stopping signal, or 0."""
    return _received[0] if _received else 0


def die_with_parent() -> None:
    if not (parent := int(os.environ.pop(PARENT, 0))):
        return
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, int(signal.SIGKILL))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="parent", daemon=True).start()
