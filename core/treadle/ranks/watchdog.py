"""Ends a rank that makes no progress, with its stack.

The collectives' own timeout can't tell a hang from a peer that is compiling or saving, so it is
only a backstop. A rank that does such slow work says so in a file that the others' watchdogs read.
"""

import contextlib
import faulthandler
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

from treadle.ranks import flight_recorder

_COMPILER_FILES = (
    "_dynamo/convert_frame.py", "_inductor/compile_fx.py", "_inductor/codecache.py",
    "_inductor/async_compile.py", "triton/compiler/compiler.py", "triton/runtime/build.py",
)  # fmt: skip
_COLLECTIVE_FILES = ("distributed_c10d.py", "_functional_collectives.py", "_fsdp_collectives.py")
_GPU_FILES = ("torch/cuda/__init__.py", "torch/cuda/streams.py", "torch/accelerator/__init__.py")


class Watchdog:
    """Watches the thread that creates it, from `start` until `stop`."""

    def __init__(
        self, seconds: float, slow_seconds: float, on_hang: Callable[[str, bool], None]
    ) -> None:
        """It allows `seconds` without a `beat`, or `slow_seconds` of slow work.

        `on_hang` gets the stack and the reason, and whether the rank is waiting for the others.
        """
        self.seconds, self._slow_seconds = seconds, slow_seconds
        self._on_hang = on_hang
        self._beats = self._slow_tasks_ended = self._unhurried_depth = 0
        self._unfinished: dict[str, int] = {}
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
    def unhurried(self) -> Iterator[None]:
        """Marks slow work, for which all ranks wait. Waiting for a rank or the GPU isn't work."""
        self._unhurried_depth += 1
        self._set_last_resort()
        try:
            yield
        finally:
            self._unhurried_depth -= 1
            self._slow_tasks_ended += 1
            self._set_last_resort()

    def _watch(self) -> None:
        if (reason := self._wait_for_a_hang()) is None:
            return
        if self._stack_file is not None:
            faulthandler.cancel_dump_traceback_later()
        top = _top_frames()[self._watched]
        stack = "".join(traceback.format_stack(top)).rstrip()
        is_waiting = _is_in_a_collective(top) or bool(flight_recorder.unfinished())
        self._on_hang(f"stuck at:\n{stack}\n{reason}", is_waiting)

    def _wait_for_a_hang(self) -> str | None:
        """Returns what is overdue, or None once stopped."""
        # Time is counted in ticks, so that being suspended, as by Ctrl-Z, isn't taken for a hang.
        beats, ended, idle, slow = self._beats, self._slow_tasks_ended, 0.0, 0.0
        while idle < self.seconds:
            tick = min(self.seconds / 10, 1.0)
            if self._stopping.wait(tick):
                return None
            self._set_last_resort()
            idle += tick
            has_ended_slow_work = self._slow_tasks_ended != ended
            if has_ended_slow_work or self._beats != beats:
                beats, ended, idle, slow = self._beats, self._slow_tasks_ended, 0.0, 0.0
            if has_ended_slow_work or self._is_busy():
                idle, slow = 0.0, slow + tick
                if slow > self._slow_seconds:
                    return (
                        f"Slow work has gone on for {self._slow_seconds:g} s. If that is to be "
                        "expected, raise train.timeout, of which it may take ten times."
                    )
                if self._board:
                    self._board.say_busy()
            elif self._board and idle >= 2 * tick:
                if self._board.has_alarm():
                    break
                if self._board.anyone_was_busy():
                    idle = 0.0
        return f"No progress for {self.seconds:g} s (train.timeout)."

    def _is_busy(self) -> bool:
        """Whether the rank is compiling or `unhurried`, and not just waiting in there."""
        tops = _top_frames()
        # With this frame in it, it would be a cycle, which keeps the others' tensors until a GC.
        del tops[threading.get_ident()]
        if not (self._unhurried_depth or any(map(_is_compiling, tops.values()))):
            return False
        before, self._unfinished = self._unfinished, flight_recorder.unfinished()
        if self._unfinished and self._unfinished == before:
            return False
        return not (_is_in_a_collective(tops[self._watched]) or _awaits_gpu(tops[self._watched]))

    def _set_last_resort(self) -> None:
        """A native call that keeps the GIL stops this class too, but not faulthandler's timer."""
        if self._stack_file is None:
            return
        with self._timer, contextlib.suppress(OSError):
            faulthandler.cancel_dump_traceback_later()
            if os.fstat(self._stack_file).st_size:  # It went off, yet here we are.
                os.ftruncate(self._stack_file, 0)
            seconds = self._slow_seconds if self._unhurried_depth else self.seconds
            faulthandler.dump_traceback_later(seconds + 1, file=self._stack_file)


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


def _top_frames() -> dict[int, FrameType]:
    """By thread. In Python 3.11, a garbage collection within this call can freeze the process."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()


def _is_compiling(top: FrameType) -> bool:
    return any(
        frame.f_code.co_filename.endswith(_COMPILER_FILES)
        or frame.f_code.co_name == "autotune_to_one_config"
        for frame, _ in traceback.walk_stack(top)
    )


def _is_in_a_collective(top: FrameType) -> bool:
    return top.f_code.co_filename.endswith(_COLLECTIVE_FILES)


def _awaits_gpu(top: FrameType) -> bool:
    return top.f_code.co_name == "synchronize" and top.f_code.co_filename.endswith(_GPU_FILES)
