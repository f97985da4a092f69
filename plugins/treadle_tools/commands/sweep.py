"""`treadle sweep`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from treadle.console import log
from treadle.errors import Refused
from treadle_tools.commands.arguments import JsonOption, RecipeArgument, print_json
from treadle_tools.sweeps.options import DEFAULT_TRIALS, MOST_TRIALS

if TYPE_CHECKING:
    from treadle_tools.api.sweep import SweepResult


def sweep(
    recipe: RecipeArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OVERRIDE]...",
            help="Such as optimizer.lr=1e-3,3e-3 or 'model.layers=range(2,5)' or "
            "'optimizer.lr=tag(log,interval(1e-4,1e-2))'.",
        ),
    ] = None,
    pair: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY,KEY...",
            help="Try these keys' first values together, then their second, and so on. Repeatable.",
        ),
    ] = None,
    method: Annotated[
        Literal["grid", "random", "tpe"] | None,
        typer.Option(help="How to choose trials.", show_default="grid"),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(min=1, help="How many, for random and tpe.", show_default=str(DEFAULT_TRIALS)),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="Its last value ranks a trial.", show_default="val/loss")
    ] = None,
    mode: Annotated[
        Literal["min", "max"] | None, typer.Option(help="Which end is best.", show_default="min")
    ] = None,
    prune: Annotated[
        bool | None, typer.Option(help="End trials that fall behind.", show_default="with tpe")
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, help="Trials at once.", show_default="as many as fit")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="For the search.", show_default="0")] = None,
    allow_large: Annotated[
        bool, typer.Option("--allow-large", help=f"Allow more than {MOST_TRIALS:,} trials.")
    ] = False,
    locked: Annotated[
        bool, typer.Option("--locked", help="Refuse unless all but the swept keys match the lock.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the trials, but start none.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Try many settings, each as a run of its own, and rank them. The same command resumes."""
    from treadle_tools.api.sweep import sweep

    result = sweep(
        recipe,
        overrides or (),
        pair=pair,
        method=method,
        trials=trials,
        metric=metric,
        mode=mode,
        prune=prune,
        parallel=parallel,
        seed=seed,
        allow_large=allow_large,
        locked=locked,
        dry_run=dry_run,
    )
    if as_json:
        print_json(result.to_dict())
    elif result.trials:
        _print_ranking(result, dry_run)
    for trial in result.failures:
        log.error(f"The trial {trial.label} {trial.state}: {trial.message}")
    if result.stopped_by:
        log.info("Stopped. The same command resumes the sweep.")
        raise typer.Exit(128 + result.stopped_by)
    raise typer.Exit(1 if result.failures and not dry_run else 0)


def recipe_arguments(recipe: str, arguments: Any) -> dict[str, Any]:
    """The values that a recipe's `sweep` gives to this command's parameters."""
    if isinstance(arguments, str | dict) or not all(isinstance(a, str) for a in arguments):
        raise Refused(
            f"{recipe}: sweep must be a list of arguments, such as "
            '["optimizer.lr=1e-3,3e-3", "--metric=val/loss"].'
        )
    app = typer.Typer(add_completion=False)
    app.command()(sweep)
    try:
        return dict(
            typer.main.get_command(app).make_context("sweep", ["RECIPE", *arguments]).params
        )
    except Exception as error:  # Which class it is depends on the version of typer.
        if not hasattr(error, "format_message"):
            raise
        raise Refused(f"{recipe}: in sweep: {error.format_message()}") from None


def _print_ranking(result: SweepResult, dry_run: bool) -> None:
    from treadle_tools.reports.tables import print_table, shown_path
    from treadle_tools.sweeps.results import table

    print_table(table(result.trials, result.metric))
    if result.command:
        heading = "The best trial so far" if dry_run else "The best trial"
        print(f"\n{heading}:\n  {result.command}")
    if not dry_run:
        files = (shown_path(result.path / name) for name in ("results.csv", "report.html"))
        print("Results:", *files, sep="\n  ")
