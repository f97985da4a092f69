"""Messages for the user. They go to stderr, as plain text, and into the rank's log."""

import logging
import sys

log = logging.getLogger("treadle")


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
