"""Holds on to a checkpoint of a live run, which may delete it at any moment."""

import contextlib
import errno
import os
import shutil
import socket
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import psutil

from treadle.store.checkpoints.catalog import MANIFEST, Damaged, SavedCheckpoint

_ATTEMPTS = 20
_FORGOTTEN_SECONDS = 7 * 86400
"""The age at which a hold from another machine is taken for a dead process's."""


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise
        shutil.copyfile(source, target)  # Some file systems have no hard links.


def hold(select: Callable[[], SavedCheckpoint]) -> SavedCheckpoint:
    """The weights of what `select` gives, under names of their own until the result is dropped."""
    for _ in range(_ATTEMPTS):
        checkpoint = select()
        with contextlib.suppress(FileNotFoundError, Damaged):
            return _linked(checkpoint)
    return select()  # It is no race, so reading it will say what is wrong.


def _linked(checkpoint: SavedCheckpoint) -> SavedCheckpoint:
    run = checkpoint.path.parent.parent
    _remove_forgotten(run)
    prefix = f".held-{socket.gethostname()}-{os.getpid()}-"
    try:
        home = Path(tempfile.mkdtemp(prefix=prefix, dir=run))
    except OSError:  # Another user's run, or a read-only mount: the files are then copied.
        home = Path(tempfile.mkdtemp(prefix=prefix))
    held = SavedCheckpoint(home / checkpoint.path.name, checkpoint.step)
    weakref.finalize(held, _release, home, os.getpid())
    held.path.mkdir()
    shutil.copyfile(checkpoint.path / MANIFEST, held.path / MANIFEST)
    for name in held.manifest["files"]:
        if name.startswith("model-"):
            link_or_copy(checkpoint.path / name, held.path / name)
    if (checkpoint.path / MANIFEST).read_bytes() != (held.path / MANIFEST).read_bytes():
        raise Damaged(f"{checkpoint.path} has been saved again.")
    return held


def _release(home: Path, owner: int) -> None:
    if os.getpid() == owner:  # And not a worker that it forked.
        shutil.rmtree(home, ignore_errors=True)


def _remove_forgotten(run: Path) -> None:
    for home in run.glob(".held-*"):
        with contextlib.suppress(OSError, ValueError):
            host, pid, _ = home.name.removeprefix(".held-").rsplit("-", 2)
            is_dead = host == socket.gethostname() and not psutil.pid_exists(int(pid))
            if is_dead or time.time() - home.stat().st_mtime > _FORGOTTEN_SECONDS:
                shutil.rmtree(home)
