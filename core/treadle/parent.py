"""Keeps a process from outliving the one that it works for."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

import psutil

_VARIABLE = "TREADLE_PARENT"
_PR_SET_PDEATHSIG = 1


def die_with(pid: int) -> None:
    """Kill this process when process `pid`, usually its parent, has ended."""
    if sys.platform == "linux" and os.getppid() == pid:  # This works even if Python is stuck.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="parent", daemon=True).start()


def child_environment() -> dict[str, str]:
    """The variables with which `die_with_supervisor` ties a child to this process."""
    return {_VARIABLE: str(os.getpid())}


def die_with_supervisor() -> None:
    if pid := os.environ.pop(_VARIABLE, None):
        die_with(int(pid))
