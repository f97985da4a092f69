"""Where a rank's messages go, and how it records the error or the hang that ends it."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import sys
import threading
import time

from treadle.console import log
from treadle.ranks import flight_recorder
from treadle.ranks.watchdog import Board
from treadle.store import errors
from treadle.store.errors import RankError
from treadle.store.folder import RunFolder
from treadle.store.lease import Lease, Replaced

_STACKS_SECONDS = 10.0
"""How long a rank that has found a hang waits for the others to record their stacks."""


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the write that matters."""


class Reporter:
    """`supervised` says that a launcher prints the errors once the ranks have ended."""

    def __init__(self, folder: RunFolder, rank: int, supervised: bool) -> None:
        self._folder, self._rank, self._supervised = folder, rank, supervised
        self.lease: Lease | None = None
        """Until it is known, the run may be another process's, so errors go only to stderr."""
        self.board = Board(folder.logs / ".busy", errors.alarm_file(folder), self._may_write)
        self._terminal = os.dup(2)
        self._file: logging.Handler | None = None
        self._redirected = False
        self._ending = threading.Lock()

    def open_log(self) -> None:
        """Rank 0 keeps the terminal. Under a launcher, all that the others print goes to a file."""
        if self.lease:
            self.lease.check()
        self._folder.logs.mkdir(parents=True, exist_ok=True)
        path = self._folder.log(self._rank)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        faulthandler.enable(descriptor)
        if self._rank and self._supervised:
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            self._redirected = True
            return
        self._file = _LogFile(path, encoding="utf-8", errors="backslashreplace")
        self._file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._file.addFilter(lambda _: self._may_write())
        log.addHandler(self._file)

    def failed(self, error: BaseException) -> int:
        """Record why this rank is leaving, and return its exit status."""
        if not self._ending.acquire(blocking=False):
            threading.Event().wait()  # The watchdog came first, and will end the process.
        failure = RankError.of(self._rank, error)
        if self.lease:
            try:
                self.lease.check()
            except Replaced as replaced:  # Then `error` is only a symptom.
                failure = RankError.of(self._rank, replaced)
        self._record(failure)
        return failure.status

    def hung(self, text: str, is_waiting: bool) -> None:
        """Record the stack, have the other ranks record theirs, and end the process."""
        try:
            if self._ending.acquire(blocking=False):
                self._record(RankError(self._rank, time.time(), 1, text, True, is_waiting))
            if self._may_write():
                self.board.raise_alarm()
                with contextlib.suppress(OSError):
                    flight_recorder.save(self._folder.logs, self._rank)
                ranks = int(os.environ.get("WORLD_SIZE", 1))
                deadline = time.monotonic() + _STACKS_SECONDS
                while len(errors.rank_errors(self._folder)) < ranks and time.monotonic() < deadline:
                    time.sleep(0.2)
        finally:
            os._exit(1)

    def tidy(self) -> None:
        with contextlib.suppress(OSError):
            if self._may_write():
                errors.stack_file(self._folder, self._rank).unlink()

    def _may_write(self) -> bool:
        return self.lease is not None and not self.lease.is_replaced()

    def _record(self, error: RankError) -> None:
        line = f"rank {self._rank}: {error.text}"
        if not self._may_write():
            if self._rank == 0 or not self.lease:
                self._tell_terminal(error.text)
            return
        if not (error.save(self._folder) and self._supervised):
            self._tell_terminal(line)
        with contextlib.suppress(OSError):
            if self._file:
                self._file.handle(logging.makeLogRecord({"msg": line}))
            elif self._redirected:
                print(line, file=sys.stderr, flush=True)
            if self._rank == 0 and not self._supervised:
                cause = next(iter(errors.rank_errors(self._folder)), error)
                self._folder.update_status(state="failed", message=cause.text.splitlines()[-1])

    def _tell_terminal(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._terminal, f"error: {text}\n".encode(errors="backslashreplace"))
