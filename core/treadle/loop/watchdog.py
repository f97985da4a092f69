"""Ends a rank that makes no progress, with its stack.

It stands in for the collectives' own timeout, which can't tell a hang from a peer that is compiling
or saving. A rank that is busy in that way says so in a file that the others' watchdogs read.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

_COMPILER_FILES = (
    "_dynamo/convert_frame.py", "_inductor/compile_fx.py", "_inductor/codecache.py",
    "_inductor/async_compile.py", "triton/compiler/compiler.py", "triton/runtime/build.py",
)  # fmt: skip


class Watchdog:
    def __init__(self, seconds: float, busy_file: Path, on_hang: Callable[[str], None]) -> None:
        self.seconds = seconds
        self._busy_file, self._on_hang = busy_file, on_hang
        self._progress = self._excuses = 0
        self._watched = threading.get_ident()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def beat(self) -> None:
        self._progress += 1

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """While any rank is in here, none times out."""
        self._excuses += 1
        try:
            yield
        finally:
            self._excuses -= 1
            self.beat()

    def _watch(self) -> None:
        # Time is counted in ticks, so that being suspended, as by Ctrl-Z, isn't taken for a hang.
        progress, news, idle = -1, "", 0.0
        while idle < self.seconds:
            tick = min(self.seconds / 10, 1.0)
            time.sleep(tick)
            idle += tick
            if self._progress != progress:
                progress, idle = self._progress, 0
            elif self._excuses or _is_compiling():
                idle = 0
                with contextlib.suppress(OSError):
                    self._busy_file.write_text(f"{os.getpid()} {time.time()}")
            elif idle > self.seconds / 2:
                with contextlib.suppress(OSError):
                    if (latest := self._busy_file.read_text()) != news:
                        news, idle = (
                            latest,
                            min(idle, time.time() - self._busy_file.stat().st_mtime),
                        )
        self._on_hang("".join(traceback.format_stack(sys._current_frames()[self._watched])))


def _is_compiling() -> bool:
    return any(
        frame.f_code.co_filename.endswith(_COMPILER_FILES)
        or frame.f_code.co_name == "autotune_to_one_config"
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
    )
