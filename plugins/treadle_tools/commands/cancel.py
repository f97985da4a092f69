"""`treadle cancel`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.console import log
from treadle.errors import Failed
from treadle_tools.commands.arguments import (
    run_folder,
)

if TYPE_CHECKING:
    from treadle.store.folder import RunFolder


_CANCEL_SECONDS = 120


def cancel(
    paths: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, sweeps or chains.")],
) -> None:
    """Have runs save and stop, and take them out of the queue. The same command resumes them."""
    from treadle.store.folder import RunFolder
    from treadle_tools import scheduled
    from treadle_tools.reports.summary import runs_in

    sweeps = [RunFolder(path.absolute()) for path in paths if (path / "sweep.json").exists()]
    chains = [path for path in paths if (path / "chain.json").exists()]
    others = [path for path in paths if path not in chains]
    runs = [run_folder(path) for path in others if RunFolder(path.absolute()) not in sweeps]
    for path in chains:
        from treadle_tools.chains import running

        runs += running.cancel(path.absolute())
    _stop(sweeps)  # First, so that they start no more trials.
    runs += [RunFolder(path) for sweep in sweeps for path in runs_in(sweep.path)]
    stopped = _stop(runs)
    for folder in runs:
        name = f"{folder.path.name}: " if len(runs) > 1 else ""
        state = scheduled.state_of(folder)
        if folder in stopped or sweeps or chains:
            print(f"{name}State: {state}. {folder.status().get('message', '')}".rstrip())
        else:
            print(f"{name}Nothing to cancel: the run's state is {state}.")


def _stop(folders: list[RunFolder]) -> list[RunFolder]:
    """Returns those that were under way, once they have ended."""
    from treadle_tools import scheduled

    deadline = time.monotonic() + _CANCEL_SECONDS
    if told := [folder for folder in folders if scheduled.cancel(folder)]:
        log.info("Saving, then stopping.")
    for folder in told:
        while scheduled.state_of(folder) in scheduled.ACTIVE or folder.is_held():
            if time.monotonic() > deadline:
                raise Failed(f"{folder.path} was told to stop {_CANCEL_SECONDS} s ago, and hasn't.")
            time.sleep(1)
    return told
