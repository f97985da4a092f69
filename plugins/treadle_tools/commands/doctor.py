"""`treadle doctor`."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle_tools.commands.arguments import (
    JsonOption,
    print_json,
)

if TYPE_CHECKING:
    pass


def doctor(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [OVERRIDE]...",
            help="The launcher to go through, and its settings, such as launcher.nodes=2.",
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds for each collective.")] = 60,
    as_json: JsonOption = False,
    into: Annotated[Path | None, typer.Option(hidden=True)] = None,
    cache: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Test this machine, or an allocation, with real collectives, and try known remedies."""
    from treadle.config.recipe import Recipe
    from treadle.config.resolved import Config
    from treadle.ranks import signals
    from treadle_tools.doctor import report
    from treadle_tools.doctor.examination import Examination

    given = list(arguments or ())
    named = given and "=" not in given[0] and not given[0].startswith("~")
    config = Config.resolve(given.pop(0) if named else Recipe(), given)
    launcher, root = config.build("launcher"), Path(config.tree["run"]["root"])
    examination = Examination(
        folder=into or root / ".doctor",
        cache=cache or config.cache,
        environment=launcher.env,
        seconds=timeout,
    )
    made = [folder for folder in (examination.folder, root) if not folder.exists()]
    try:
        with signals.interrupting():
            status = launcher.examine(examination)
    finally:
        for folder in made:
            with contextlib.suppress(OSError):
                folder.rmdir()
    if examination.report and into:
        examination.save()
    elif examination.report and as_json:
        print_json(examination.report)
    elif examination.report:
        print(*report.lines(examination.report), sep="\n")
    raise typer.Exit(status)
