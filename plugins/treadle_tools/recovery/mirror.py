"""Uploads a run from a thread of its launcher, so that no rank ever waits for the network."""

import contextlib
import threading
import time

from treadle.config.resolved import Config
from treadle.console import log
from treadle.errors import Failed, TreadleError
from treadle.store.checkpoints.catalog import MANIFEST
from treadle.store.folder import RunFolder
from treadle.store.lease import Lease, Replaced
from treadle_tools.recovery import layout
from treadle_tools.recovery.storage import Denied, Unavailable, patience, pauses
from treadle_tools.recovery.uploading import Uploader

_POLL_SECONDS = 0.25
_RECORD_SECONDS = 60.0
"""Between uploads of the record, while no checkpoint comes."""
_REMINDER_SECONDS = 300.0
_STOPPED_PATIENCE = 20.0
"""A run that was stopped or has failed retries only this long: it is expected to leave."""


class Mirror:
    def __init__(self, config: Config, lease: Lease) -> None:
        self._uploader, self._lease = Uploader(config, lease), lease
        self._folder, self._url = RunFolder(lease.folder), self._uploader.storage.url
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._wake = threading.Event()
        self._last_pass_retries: float | None = None
        """Set by `finish`: the seconds for which the last pass may go on failing."""
        self._is_abandoned = False
        self._is_complete = False
        self._problem = ""

    def start(self) -> None:
        """A remote that refuses us does so here, before any rank starts."""
        with contextlib.suppress(Unavailable):
            self._uploader.claim()
        if self._folder.exists() and self._folder.status().get("unmirrored"):
            self._folder.update_status(state="done", message="", unmirrored=False)
        self._thread.start()

    def finish(self, must_succeed: bool) -> None:
        """Wait for all to be uploaded. A finished run that isn't all there has failed."""
        is_done = must_succeed and self._folder.status()["state"] == "done"
        self._last_pass_retries = patience() if is_done else min(patience(), _STOPPED_PATIENCE)
        self._wake.set()
        self._thread.join(3)
        if self._thread.is_alive():
            log.info(f"Waiting for the upload to {self._url}")
            self._thread.join()
        if self._is_complete or self._lease.is_replaced():
            return
        message = (
            f"{self._problem} The run is whole in {self._folder.path}, but not in {self._url}."
        )
        if not is_done:
            log.warning(message)
            return
        message += " Keep this disk: the same command completes the upload."
        self._folder.update_status(state="failed", message=str(Failed(message)), unmirrored=True)
        raise Failed(message)

    def abandon(self) -> None:
        self._is_abandoned = True
        self._wake.set()

    def _work(self) -> None:
        sent, due, reminder, deadline = None, 0.0, 0.0, None
        waits = pauses()
        while not self._is_abandoned:
            retries, now = self._last_pass_retries, self._checkpoint_versions()
            if retries is None and now == sent and time.monotonic() < due:
                self._wake.wait(_POLL_SECONDS)
                continue
            try:
                self._uploader.upload()
            except (Unavailable, Denied, OSError) as error:
                is_news, self._problem = not self._problem, str(error)
                if is_news or time.monotonic() >= reminder:
                    log.warning(f"{error} The run goes on, and the upload will be tried again.")
                    reminder = time.monotonic() + _REMINDER_SECONDS
                if retries is None:
                    self._wake.wait(next(waits))
                    continue
                deadline = deadline or time.monotonic() + retries
                if time.monotonic() >= deadline:
                    return
                time.sleep(min(2.0, retries / 4))
                continue
            except Exception as error:
                self._problem = str(error) if isinstance(error, TreadleError) else repr(error)
                if not isinstance(error, Replaced):
                    log.error(f"{self._problem} Mirroring has stopped.")
                return
            if self._problem:
                log.info(f"run.remote: {self._url} is up to date again.")
            self._problem, waits = "", pauses()
            sent, due = now, time.monotonic() + _RECORD_SECONDS
            if retries is not None:
                self._is_complete = True
                return

    def _checkpoint_versions(self) -> dict[int, list[int]]:
        versions = {}
        with contextlib.suppress(OSError):  # One is being deleted, and the next look will tell.
            for checkpoint in self._folder.checkpoints.list():
                versions[checkpoint.step] = layout.version(checkpoint.path / MANIFEST)
        return versions
