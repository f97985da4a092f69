"""Ends a rank that makes no progress, with its stack.

It stands in for the collectives' own timeout, which can't tell a hang from a peer that is compiling
or saving. A rank that is busy in that way says so in a file that the others' watchdogs read.
"""

import contextlib
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

_COMPILER_FILES = (
    "_dynamo/convert_frame.py", "_inductor/compile_fx.py", "_inductor/codecache.py",
    "_inductor/async_compile.py", "triton/compiler/compiler.py", "triton/runtime/build.py",
)  # fmt: skip
_COLLECTIVE_FILES = ("distributed_c10d.py", "_functional_collectives.py", "_fsdp_collectives.py")


class Watchdog:
    """Watches the thread that creates it, from `start` until `stop`."""

    def __init__(self, seconds: float, on_hang: Callable[[str, bool], None]) -> None:
        """`on_hang` gets the stack, and whether it shows the rank waiting for the others."""
        self.seconds = seconds
        self._on_hang = on_hang
        self._beats = self._excuses = self._excuses_ended = 0
        self._watched = threading.get_ident()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._board: Board | None = None
        self._stack_file: int | None = None
        self._timer = threading.Lock()

    def start(self) -> None:
        self._thread.start()

    def connect(self, board: "Board", stack_file: Path) -> None:
        """Once this rank may write to the run folder."""
        with contextlib.suppress(OSError):
            self._stack_file = os.open(stack_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        self._board = board
        self._set_last_resort()
        self.beat()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        if self._stack_file is not None:
            faulthandler.cancel_dump_traceback_later()
            os.close(self._stack_file)
            self._stack_file = None

    def beat(self) -> None:
        self._beats += 1

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """While any rank works in here, none times out. Waiting in a collective isn't work."""
        self._excuses += 1
        self._set_last_resort()
        try:
            yield
        finally:
            self._excuses -= 1
            self._excuses_ended += 1
            self._set_last_resort()

    def _watch(self) -> None:
        # Time is counted in ticks, so that being suspended, as by Ctrl-Z, isn't taken for a hang.
        beats, ended, idle = self._beats, self._excuses_ended, 0.0
        while idle < self.seconds:
            tick = min(self.seconds / 10, 1.0)
            if self._stopping.wait(tick):
                return
            self._set_last_resort()
            board, idle = self._board, idle + tick
            if self._excuses_ended != ended or self._is_busy():
                ended, idle = self._excuses_ended, 0
                if board:
                    board.say_busy()
            elif self._beats != beats:
                beats, idle = self._beats, 0
            elif board and idle >= 2 * tick:
                if board.has_alarm():
                    break
                if board.anyone_was_busy():
                    idle = 0
        if self._stack_file is not None:
            faulthandler.cancel_dump_traceback_later()
        frame = sys._current_frames()[self._watched]
        self._on_hang("".join(traceback.format_stack(frame)).rstrip(), _is_waiting(frame))

    def _is_busy(self) -> bool:
        tops = sys._current_frames()
        # With this frame in it, it would be a cycle, which keeps the others' tensors until a GC.
        del tops[threading.get_ident()]
        if self._excuses and not _is_waiting(tops[self._watched]):
            return True
        return any(
            frame.f_code.co_filename.endswith(_COMPILER_FILES)
            or frame.f_code.co_name == "autotune_to_one_config"
            for top in tops.values()
            for frame, _ in traceback.walk_stack(top)
        )

    def _set_last_resort(self) -> None:
        """A native call that keeps the GIL stops this class too, but not faulthandler's timer."""
        if self._stack_file is None:
            return
        with self._timer, contextlib.suppress(OSError):
            faulthandler.cancel_dump_traceback_later()
            if os.fstat(self._stack_file).st_size:  # It went off, yet here we are.
                os.ftruncate(self._stack_file, 0)
            if not self._excuses:
                faulthandler.dump_traceback_later(self.seconds + 1, file=self._stack_file)


class Board:
    """What the ranks' watchdogs tell each other, through files: collectives may be stuck."""

    def __init__(self, busy: Path, alarm: Path, may_write: Callable[[], bool]) -> None:
        self._busy, self._alarm, self._may_write = busy, alarm, may_write
        self._news = b""

    def say_busy(self) -> None:
        with contextlib.suppress(OSError):
            if self._may_write():
                # In place, so that it works on a full disk.
                descriptor = os.open(self._busy, os.O_WRONLY | os.O_CREAT, 0o644)
                try:
                    os.write(descriptor, f"{os.getpid():12} {time.time_ns():24}".encode())
                finally:
                    os.close(descriptor)

    def anyone_was_busy(self) -> bool:
        """Since this was last asked. It compares no clocks, which differ between machines."""
        before = self._news
        with contextlib.suppress(OSError):
            self._news = self._busy.read_bytes()
        return self._news != before

    def raise_alarm(self) -> None:
        with contextlib.suppress(OSError):
            self._alarm.touch()

    def has_alarm(self) -> bool:
        with contextlib.suppress(OSError):
            return self._alarm.exists()
        return False


def _is_waiting(top: FrameType) -> bool:
    return top.f_code.co_filename.endswith(_COLLECTIVE_FILES)
