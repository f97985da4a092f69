"""Progress on stderr: a bar on a terminal, and a plain line now and then elsewhere."""

import sys
import time
from typing import Self

_QUIET_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 10.0
_SETTLING_SECONDS = 2.0  # Until then, starting up dominates any estimate.
_BAR_WIDTH = 24


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Progress:
    """Reports work that is measured in bytes. Work that ends at once is not mentioned.

    It draws only when updated: a drawing thread could hold the lock on stderr across a fork.
    """

    def __init__(self, work: str, total: int | None) -> None:
        self._work = work
        self._total = total
        self._done = 0
        self._terminal = sys.stderr.isatty()
        self._began = time.monotonic()
        self._due = self._began + _QUIET_SECONDS
        self._shown = False

    def __enter__(self) -> Self:
        return self

    def update(self, done: int) -> None:
        self._done = done
        if done and (now := time.monotonic()) >= self._due:
            self._due = now + (0.1 if self._terminal else _SECONDS_BETWEEN_LINES)
            self._show(self._line(now - self._began))

    def __exit__(self, kind: object, *_: object) -> None:
        if self._shown and kind is None:
            seconds = time.monotonic() - self._began
            self._show(f"{self._work}: {self._done / 1e6:,.1f} MB in {seconds:,.1f} s")
        if self._shown and self._terminal:
            say("")

    def _line(self, seconds: float) -> str:
        amount = f"{self._done / 1e6:,.0f} MB at {self._done / 1e6 / seconds:,.1f} MB/s"
        if not self._total or seconds < _SETTLING_SECONDS:
            return f"{self._work}: {amount}"
        share = min(self._done / self._total, 1.0)
        minutes, rest = divmod(round(seconds * (1 - share) / share), 60)
        bar = f"{'#' * round(share * _BAR_WIDTH):-<{_BAR_WIDTH}} " if self._terminal else ""
        return f"{self._work}: {bar}{share:.0%}, {amount}, {minutes}:{rest:02} left"

    def _show(self, line: str) -> None:
        self._shown = True
        sys.stderr.write(f"\r{line}\x1b[K" if self._terminal else f"{line}\n")
        sys.stderr.flush()
