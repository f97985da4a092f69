"""One writer for each run folder, on shared file systems too.

Each holder creates the next numbered file in `.lease/` and rewrites it every second. A holder has
been replaced once its own isn't the highest, which it checks before each write. File locks
aren't used: many cluster file systems lack them, and a frozen process would keep its own for ever.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from treadle.console import log
from treadle.errors import Failed, Refused

ENVIRONMENT = "TREADLE_LEASE"
"""Passes a lease's number from the process that holds it to the ranks."""
BEAT_SECONDS = 1.0

_silent: dict[Lease, dict[str, Any]] = {}
"""Holders that this process has already waited out."""


class Replaced(Failed):
    """Another process has taken the run over, so this one must write nothing more."""


@dataclass(frozen=True)
class Lease:
    folder: Path
    number: int

    @property
    def file(self) -> Path:
        return self.folder / ".lease" / f"{self.number:06d}"

    @classmethod
    def newest(cls, folder: Path) -> Lease:
        """The last lease that was taken, or number 0."""
        try:
            names = [file.name for file in (folder / ".lease").iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            names = []
        return cls(folder, max((int(name) for name in names if name.isdecimal()), default=0))

    def is_replaced(self) -> bool:
        # Listing makes NFS ask its server, where it may remember that one name was absent.
        return Lease.newest(self.folder) != self

    def check(self) -> None:
        if self.is_replaced():
            raise Replaced(
                f"Another process has taken over {self.folder}, or removed it. This one is leaving."
            )

    def holder(self) -> dict[str, Any] | None:
        """The holder's `host` and `pid`, unless it has let go or is known to be dead."""
        try:
            record: dict[str, Any] = json.loads(self.file.read_text())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:
            return {"host": "a machine", "pid": "unknown"}  # Caught between creation and writing.
        if record.get("released") or (record.get("machine") == _machine() and not _process(record)):
            return None
        return record

    def is_live(self) -> bool:
        """A quick guess, for listings: it trusts that the machines' clocks roughly agree."""
        return self.holder() is not None and time.time() - self.file.stat().st_mtime < _patience()


@contextlib.contextmanager
def hold(folder: Path) -> Iterator[Lease]:
    """Become the folder's writer, or refuse if it has a live one."""
    last = Lease.newest(folder)
    if not last.number:
        last = _start_numbering(folder)
    refuse_if_live(last)
    lease = Lease(folder, last.number + 1)
    lease.file.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(lease.file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o644)
    except FileExistsError:
        raise _in_use(lease) from None
    record = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "machine": _machine(),
        "started": psutil.Process().create_time() - psutil.boot_time(),
    }

    def beat(**more: Any) -> None:
        # In place and at one length, so that it works on a full disk.
        if not lease.is_replaced():
            os.pwrite(descriptor, json.dumps(record | more).ljust(511).encode() + b"\n", 0)
            os.fsync(descriptor)

    def keep_beating() -> None:
        while not leaving.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                beat(beat=time.time())

    try:
        beat()
    except OSError:
        os.close(descriptor)
        lease.file.unlink()  # Left empty, it would keep the next start waiting.
        raise
    leaving = threading.Event()
    heart = threading.Thread(target=keep_beating, name="lease", daemon=True)
    heart.start()
    try:
        yield lease
    finally:
        leaving.set()
        heart.join()
        with contextlib.suppress(OSError):
            beat(released=True)
        os.close(descriptor)


def _start_numbering(folder: Path) -> Lease:
    """Begin at random, so that a deleted folder's holder doesn't take a new one for its own."""
    draft = folder / f".lease-{secrets.token_hex(4)}"
    draft.mkdir(parents=True)
    try:
        (draft / str(10**6 + secrets.randbelow(10**9))).write_text('{"released": true}')
        with contextlib.suppress(OSError):  # Of several starters, one succeeds.
            draft.rename(folder / ".lease")
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Lease.newest(folder)


def refuse_if_live(lease: Lease) -> None:
    """Return only if the holder is gone, or shows no heartbeat for a while."""
    if (holder := lease.holder()) is None or _silent.get(lease) == holder:
        return
    process = _process(holder) if holder.get("machine") == _machine() else None
    if process and process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP):
        for _ in range(10):  # A process that was just killed takes a moment to go.
            time.sleep(0.1)
            if lease.holder() is None:
                return
        raise _in_use(lease)
    log.info(f"Waiting up to {_patience():.0f} s to see if {_name(holder)} still runs this run.")
    deadline = time.monotonic() + _patience()
    while time.monotonic() < deadline:
        if (now := lease.holder()) is None:
            return
        if now != holder:
            raise _in_use(lease)
        time.sleep(0.2)
    _silent[lease] = holder


def _patience() -> float:
    return float(os.environ.get("TREADLE_LEASE_SECONDS", 30))


def _in_use(lease: Lease) -> Refused:
    holder = lease.holder()
    return Refused(
        f"{lease.folder} is in use by {_name(holder) if holder else 'another process'}. "
        "Stop it with `treadle cancel`, or give another run.dir."
    )


def _name(holder: dict[str, Any]) -> str:
    return f"process {holder.get('pid')} on {holder.get('host')}"


def local_process(lease: Lease) -> psutil.Process | None:
    """The holder, if it is alive on this machine."""
    holder = lease.holder()
    return _process(holder) if holder and holder.get("machine") == _machine() else None


def _process(record: dict[str, Any]) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(record["pid"])
        same = abs(process.create_time() - psutil.boot_time() - record["started"]) < 2
        if same and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _machine() -> str:
    """Names the set of processes whose ids this one can look up, even inside a container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def check_inherited(folder: Path) -> None:
    """In a launcher's child process: raise if the launcher has lost the run to another."""
    if number := os.environ.get(ENVIRONMENT):
        Lease(folder, int(number)).check()
