"""`treadle logs`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.console import log
from treadle.errors import Failed, Refused
from treadle_tools.commands.arguments import (
    RunArgument,
    run_folder,
)

if TYPE_CHECKING:
    pass


def logs(
    run: RunArgument,
    rank: Annotated[int | None, typer.Option(min=0, help="Show this rank's own log.")] = None,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, help="Earlier lines of each file. 0 is all.")
    ] = 100,
    follow: Annotated[bool, typer.Option(help="Go on until the run has ended.")] = True,
) -> None:
    """Print a run's log, and follow it while the run is queued or running.

    The last line gives the run's state. The exit status is 0 even if the run has failed.
    """
    from treadle_tools import scheduled
    from treadle_tools.reports.following import Follower

    folder, follower = run_folder(run), Follower(lines or None)
    state, asked_at = "", -float("inf")
    while True:
        if time.monotonic() - asked_at > 5:  # A scheduler serves many people.
            asked_at, before = time.monotonic(), state
            try:
                state = scheduled.state_of(folder)
            except Failed as error:
                log.warning(str(error))
            if state == "queued" != before:
                log.info("The run is waiting in the queue.")
        files = scheduled.logs_of(folder) if rank is None else [folder.log(rank)]
        for text in follower.news(files):
            print(text, end="", flush=True)
        if not (follow and state in (*scheduled.ACTIVE, "")):
            break
        time.sleep(0.5)
    if rank is not None and not files[0].exists():
        raise Refused(f"--rank: rank {rank} has no log in {folder.logs}.")
    log.info(f"State: {state or 'unknown'}. {folder.status().get('message', '')}".rstrip())
