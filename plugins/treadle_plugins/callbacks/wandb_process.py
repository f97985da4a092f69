"""Starts `wandb_mirror.py` and talks to it, without ever waiting on it until it is closed."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

_LOCAL_SECONDS = 120.0
"""For importing and writing files, which a busy machine may be slow at but won't hang in."""


class MirrorProcess:
    def __init__(
        self, settings: dict[str, Any], log_file: Path, on_reply: Callable[[dict[str, str]], None]
    ) -> None:
        self.replies: dict[str, str] = {}
        """All that the mirror has said so far."""
        self._queue: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._on_reply = on_reply
        log_file.parent.mkdir(exist_ok=True)
        with log_file.open("ab") as log:
            # In a session of its own, it gets no Ctrl-C and has no terminal to prompt at.
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("wandb_mirror.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={"WANDB_ERROR_REPORTING": "false", **os.environ, "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )
        self.send(**settings)
        self._reader = threading.Thread(target=self._read, name="wandb replies", daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, name="wandb feed", daemon=True).start()

    def send(self, **message: Any) -> None:
        if self._process.poll() is None:
            self._queue.put(message)

    def close(self, status: int, seconds: float) -> bool:
        """End the run, and say whether all was delivered. The network gets `seconds` for it."""
        self._queue.put({"exit": status})
        left = {True: seconds, False: _LOCAL_SECONDS}
        try:
            while self._reader.is_alive() and min(left.values()) >= 0:
                on_network = self.replies.get("mode") in ("connecting", "online")
                self._reader.join(0.1)
                left[on_network] -= 0.1
            if not self._reader.is_alive():
                self._process.wait()
        finally:
            self._process.kill()
            self._process.wait()
        return self._process.returncode == 0

    def _write(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            message: dict[str, Any] = {}
            while "exit" not in message:
                message = self._queue.get()
                pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()
            self._reader.join()  # The mirror takes a closed pipe to mean that nobody is waiting.

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for line in pipe:
                with contextlib.suppress(ValueError):
                    reply = json.loads(line)
                    self.replies |= reply
                    self._on_reply(reply)
