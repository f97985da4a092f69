"""`treadle report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from treadle.console import log
from treadle.errors import Refused
from treadle_tools.commands.arguments import JsonOption, print_json


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs, sweeps, or folders of runs.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path(
        "report.html"
    ),
    as_json: JsonOption = False,
) -> None:
    """Write one self-contained HTML page of curves, throughput, samples and settings."""
    from treadle_tools.reports.page import write_page
    from treadle_tools.reports.summary import Summary, runs_in
    from treadle_tools.reports.tables import printable

    paths: list[Path] = []
    for folder in folders:
        if not (held := runs_in(folder.absolute())):
            raise Refused(
                f"{folder} is not a run folder, and holds none. `treadle runs` lists them."
            )
        paths += held
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise Refused(f"--output: {output} must be a file in a folder that exists.")
    found = [Summary.read(path) for path in dict.fromkeys(path.resolve() for path in paths)]
    for run in found:
        if run.state == "damaged":
            log.warning(printable(run.message))
    write_page(output, found[0].path.name if len(found) == 1 else f"{len(found)} runs", found)
    if as_json:
        print_json({"report": output.absolute(), "runs": [run.path for run in found]})
    else:
        print(output)
