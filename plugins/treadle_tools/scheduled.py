"""What a run's launcher knows of it. This loads installed plugins, and nothing from the folder."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import yaml

from treadle.config import registry
from treadle.contracts.launcher import Launcher
from treadle.errors import Failed, Refused
from treadle.store import lease
from treadle.store.folder import RunFolder

if TYPE_CHECKING:
    from treadle.config.resolved import Config

ACTIVE = ("queued", "running")


def launcher_of(folder: RunFolder) -> type[Launcher] | None:
    """The class that last started the run, if it is an installed plugin."""
    try:
        text = (folder.path / "config.yaml").read_text(encoding="utf-8")
        stored = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        found = registry.find("launcher", str(stored["launcher"]["_plugin_"])).load()
    except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError, Refused):
        return None
    return found if isinstance(found, type) and issubclass(found, Launcher) else None


def state_of(folder: RunFolder) -> str:
    """`folder.state()`, unless a scheduler knows better. Raises `Failed` if that doesn't answer."""
    launcher = launcher_of(folder)
    return (launcher and launcher.state(folder)) or folder.state()


def logs_of(folder: RunFolder) -> list[Path]:
    return (launcher_of(folder) or Launcher).logs(folder)


def cancel(folder: RunFolder) -> bool:
    """Ask a run to save and stop, without waiting for it. False if it isn't queued or running."""
    if (launcher := launcher_of(folder)) and launcher.cancel(folder):
        return True
    newest = lease.Lease.newest(folder.path)
    if process := lease.local_process(newest):
        with contextlib.suppress(psutil.NoSuchProcess):
            try:
                process.terminate()
            except psutil.AccessDenied:
                raise Refused(f"Process {process.pid} runs it, and is another user's.") from None
        return True
    if newest.is_live() and (holder := newest.holder()):
        raise Refused(
            f"Process {holder.get('pid')} on {holder.get('host')} runs it. Cancel it on that "
            "machine, or stop the job with whatever started it."
        )
    return False


def refuse_if_elsewhere(folder: RunFolder, config: Config) -> None:
    """Refuse a run that another kind of launcher than `config`'s has queued or is running."""
    other = launcher_of(folder)
    if other and not isinstance(config.build("launcher"), other):
        with contextlib.suppress(Failed):  # The lease still keeps two writers apart.
            if (state := other.state(folder)) in ACTIVE:
                raise Refused(
                    f"{folder.path} is {state} with {other.__name__}. "
                    "Stop it with `treadle cancel`, or give another run.dir."
                )
