"""`treadle runs`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from treadle.console import log
from treadle.errors import Refused
from treadle_tools.commands.arguments import JsonOption, print_json

_MOST_SETTINGS = 6


def runs(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="Or a sweep. The default is $TREADLE_RUNS or runs."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, oldest first, with the settings in which they differ."""
    from treadle_tools.reports.differences import differing_keys, telling_settings
    from treadle_tools.reports.summary import Summary, runs_in
    from treadle_tools.reports.tables import print_fitted, printable

    if folder is not None and not folder.is_dir():
        raise Refused(f"There is no folder {folder}.")
    root = (folder or Path(os.environ.get("TREADLE_RUNS") or "runs").expanduser()).absolute()
    found = sorted(map(Summary.read, runs_in(root)), key=lambda run: run.created)
    keys = differing_keys(found)
    if as_json:
        facts = ("path", "state", "step", "steps", "best_loss", "created", "group", "message")
        print_json(
            [
                {name: getattr(run, name) for name in facts}
                | {"settings": {key: run.settings[key] for key in keys if key in run.settings}}
                for run in found
            ]
        )
        return
    if not found:
        log.info(f"There are no runs in {root}.")
        return
    rows: list[list[object]] = [["run", "state", "step", "best loss"]]
    settings = [["settings"]]
    for run, own in zip(found, telling_settings(found, keys), strict=True):
        step = f"{run.step}/{run.steps}" if run.steps else None
        rows.append([os.path.relpath(run.path), run.state, step, run.best_loss])
        if len(own) > _MOST_SETTINGS:
            own[_MOST_SETTINGS:] = [f"(+{len(own) - _MOST_SETTINGS})"]
        settings.append(own)
    print_fitted(rows, settings)
    for run in found:
        if run.state == "damaged":
            log.warning(printable(run.message))
