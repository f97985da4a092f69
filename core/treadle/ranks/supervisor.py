"""What a process owes to the processes that it starts, so that each stop lets them save."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import psutil

from treadle import parent
from treadle.console import log, outlive_readers
from treadle.ranks import signals

_FROZEN_SHARE = 0.75
"""Of `train.timeout`. A frozen rank must be woken before the others give up waiting for it."""


class Supervisor:
    """For a launcher. While it is open, signals that stop a run go on to the processes `pids()`.

    They then save and exit with 128 + the signal's number. A second Ctrl-C kills them.
    """

    SIGNALS = signals.STOPPING

    def __init__(self, pids: Callable[[], Iterable[int]]) -> None:
        self.stopped_by = 0
        """The first of those signals, or 0."""
        self.at_once = False
        """Whether a second Ctrl-C came."""
        self._pids, self._stopped_at = pids, 0.0
        self._frozen: dict[int, tuple[float, float]] = {}
        """By process: for how long it has been frozen, and when that was last seen."""

    def __enter__(self) -> Self:
        outlive_readers()
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._before = signals.handle(self._forward) if on_main_thread else {}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def starting(self) -> Iterator[dict[str, str]]:
        """Start the processes in here, with these variables added to their environment.

        A `Job.command` then dies with this process, and gets no signal until it can handle it.
        """
        before = signal.pthread_sigmask(signal.SIG_BLOCK, self.SIGNALS)  # Children inherit it.
        try:
            yield parent.child_environment()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        if self.stopped_by:  # It came before `pids` listed them.
            _send(self.stopped_by, self._pids())

    def wake_frozen(self, pid: int, timeout: float) -> bool:
        """Call this often. If SIGSTOP holds `pid` for most of `timeout`, it is made to save and
        stop, and the result is true.
        """
        now = time.monotonic()
        seconds, seen = self._frozen.pop(pid, (0.0, now))
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                seconds += min(now - seen, 0.5)  # After Ctrl-Z, this process stood still too.
                if seconds >= _FROZEN_SHARE * timeout:
                    _send(signal.SIGTERM, [pid])
                    return True
                self._frozen[pid] = (seconds, now)
        return False

    def _forward(self, number: int, _frame: object) -> None:
        is_first = not self.stopped_by
        if is_first:
            self.stopped_by, self._stopped_at = number, time.monotonic()
        # One keypress can arrive twice: from the terminal, and from `make` or `timeout`.
        elif number == signal.SIGINT and time.monotonic() - self._stopped_at > 1:
            self.at_once = True
        _send(signal.SIGKILL if self.at_once else number, self._pids())
        if is_first and number == signal.SIGINT:
            with contextlib.suppress(RuntimeError):  # The signal came in the middle of a print.
                if sys.stderr.isatty():
                    print("\r\x1b[K", end="", file=sys.stderr)  # Over the bar and the echoed ^C.
                log.info("Saving, then stopping. Press Ctrl-C again to stop at once.")


def _send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
            os.kill(pid, signal.SIGCONT)  # A frozen process can't act on it.
