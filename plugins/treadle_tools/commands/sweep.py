"""`treadle sweep`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from treadle.console import log
from treadle.errors import Refused
from treadle_tools.commands.arguments import JsonOption, RecipeArgument, print_json
from treadle_tools.sweeps.options import DEFAULT_TRIALS, MOST_TRIALS, Options

if TYPE_CHECKING:
    from treadle_tools.sweeps.sweep import Sweep


def sweep(
    context: typer.Context,
    recipe: RecipeArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OVERRIDE]...",
            help="Such as optimizer.lr=1e-3,3e-3 or 'model.layers=range(2,5)' or "
            "'optimizer.lr=tag(log,interval(1e-4,1e-2))'.",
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
    from treadle.config.resolved import load_recipe
    from treadle_tools.sweeps.sweep import Sweep

    loaded = load_recipe(recipe)[0]
    layers = [_recipe_arguments(context, recipe, loaded.sweep), context.params]
    lines = [line for layer in layers for line in layer["overrides"] or ()]
    chosen = {
        name: layer[name]
        for layer in layers
        for name in (field.name for field in dataclasses.fields(Options))
        if layer[name] is not None and (layer[name] is not False or name == "prune")
    }
    if chosen.get("method") == "grid" and trials is None:
        chosen.pop("trials", None)  # The recipe's count is for the recipe's method.
    planned = Sweep(recipe, loaded, lines, Options(**chosen))
    if dry_run:
        log.info(
            f"The sweep has {planned.total} distinct trials. Those that aren't finished would run "
            f"{planned.slots.most} at a time."
        )
    stopped_by = 0 if dry_run else planned.run()
    failed = _print_results(planned, as_json, dry_run)
    if stopped_by:
        log.info("Stopped. The same command resumes the sweep.")
    raise typer.Exit(128 + stopped_by if stopped_by else int(failed and not dry_run))


def _recipe_arguments(context: typer.Context, recipe: str, arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str | dict) or not all(isinstance(a, str) for a in arguments):
        raise Refused(
            f"{recipe}: sweep must be a list of arguments, such as "
            '["optimizer.lr=1e-3,3e-3", "--metric=val/loss"].'
        )
    try:
        return dict(context.command.make_context("sweep", ["RECIPE", *arguments]).params)
    except Exception as error:  # Which class it is depends on the version of typer.
        if not hasattr(error, "format_message"):
            raise
        raise Refused(f"{recipe}: in sweep: {error.format_message()}") from None


def _print_results(planned: Sweep, as_json: bool, dry_run: bool) -> bool:
    """Says whether any trial failed or diverged."""
    from treadle_tools.reports.tables import print_table, shown_path
    from treadle_tools.sweeps.results import table

    found, metric = planned.results(), planned.options.metric
    best = found[0] if found and found[0].state == "done" else None
    if as_json:
        print_json(
            {
                "sweep": str(planned.folder),
                "metric": metric,
                "best": best and best.to_dict() | {"command": planned.command(best.point)},
                "trials": [result.to_dict() for result in found],
            }
        )
    elif found:
        print_table(table(found, metric))
        if best:
            print(f"\nThe best trial{' so far' * dry_run}:\n  {planned.command(best.point)}")
        if not dry_run:
            files = (shown_path(planned.folder / name) for name in ("results.csv", "report.html"))
            print("Results:", *files, sep="\n  ")
    failures = [result for result in found if result.state in ("diverged", "failed")]
    for result in failures:
        log.error(f"The trial {result.label} {result.state}: {result.message}")
    return bool(failures)
