"""Messages for the user. They go to stderr, as plain text, and into the rank's log."""

import errno
import logging
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO

from treadle.redaction import without_secrets

log = logging.getLogger("treadle")


def _take_secrets_out(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


log.addFilter(_take_secrets_out)


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` each time, so that messages print above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(f"{label}{record.getMessage()}", file=sys.stderr, flush=True)


def show_messages() -> None:
    if not any(isinstance(handler, _Stderr) for handler in log.handlers):
        log.addHandler(_Stderr())
        log.setLevel(logging.INFO)
        log.propagate = False


def outlive_readers() -> None:
    """From now on, what can't be printed is dropped, as after `| head` or a closed terminal."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):  # Not a notebook's.
            setattr(sys, name, _Lossy(stream))


class _Lossy:
    """A stream whose writes never fail."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # Spare native code and children the same.
                nowhere = os.open(os.devnull, os.O_WRONLY)
                os.dup2(nowhere, self._stream.fileno())
                os.close(nowhere)
