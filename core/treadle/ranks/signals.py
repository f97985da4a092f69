"""The signals that stop a run. This imports nothing slow.

A rank only notes them, and saves at the end of its step. Before there are ranks nothing needs
saving, so they interrupt at once.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from treadle.console import outlive_readers

STOPPING = (
    signal.SIGHUP,  # The terminal was closed, or ssh lost its connection.
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGUSR1,  # This and the next two are how schedulers warn of a limit.
    signal.SIGUSR2,
    signal.SIGXCPU,
)

_UNWIND_SECONDS = 5.0
_received: list[int] = []


class Interrupted(SystemExit):
    """Unwinds a process that `interrupting` stops."""


def handle(handler: Callable[[int, Any], object]) -> dict[int, Any]:
    """Give the stopping signals to `handler`, and return their handlers until now."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in STOPPING if not (number == signal.SIGHUP and under_nohup)]
    return {number: signal.signal(number, handler) for number in numbers}


def install() -> None:
    outlive_readers()
    handle(lambda number, _frame: _received.append(number))


def unblock() -> None:
    """A launcher may block them, so that none arrives before Python has a handler for it."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)


def received() -> int:
    """The first stopping signal, or 0."""
    return _received[0] if _received else 0


@contextlib.contextmanager
def interrupting() -> Iterator[None]:
    """In here, stopping signal N ends the process with one line and status 128 + N.

    Code inside may set handlers of its own for a while, as a launcher does while its ranks run.
    """
    outlive_readers()
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    left = threading.Event()
    reader, writer = os.pipe()

    def interrupt(number: int, _frame: object) -> None:
        if not caught:
            caught.append(number)
            raise Interrupted(128 + number)

    def insist() -> None:
        # Python runs no handler during a long native call, and some code swallows exceptions.
        while number := int.from_bytes(os.read(reader, 1)):
            if signal.getsignal(number) is interrupt and not left.wait(_UNWIND_SECONDS):
                _announce(number)
                os._exit(128 + number)
        os.close(reader)

    def restore() -> None:
        if not left.is_set():
            left.set()
            signal.set_wakeup_fd(-1)
            os.close(writer)
            for number, handler in before.items():
                signal.signal(number, handler)

    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    threading.Thread(target=insist, name="signals", daemon=True).start()
    before = handle(interrupt)
    os.register_at_fork(after_in_child=restore)
    try:
        yield
    finally:
        restore()
        if caught:  # Whatever the exception became on its way here: an import makes it an error.
            _announce(caught[0])
            raise Interrupted(128 + caught[0]) from None


def _announce(number: int) -> None:
    message = f"Stopped by {signal.Signals(number).name}. The same command goes on from here."
    print(message, file=sys.stderr, flush=True)
