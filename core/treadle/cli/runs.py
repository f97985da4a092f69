"""`treadle runs`, `diff`, `report`, `replay`, `lock` and `sync`."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.arguments import (
    JsonOption,
    OverridesArgument,
    RecipeArgument,
    RunArgument,
    print_json,
    run_folder,
)
from treadle.console import log
from treadle.errors import Refused

app = typer.Typer()

_MOST_SETTINGS = 6


@app.command()
def runs(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="Or a sweep. The default is $TREADLE_RUNS or runs."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, oldest first, with the settings in which they differ."""
    from treadle.reports.summary import Summary, differing_keys, runs_in
    from treadle.reports.tables import print_table, printable, setting_text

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
    rows: list[list[object]] = [["run", "state", "step", "best loss", "settings"]]
    for run in found:
        set_here = [key for key in keys if run.settings.get(key) is not None]
        own = [f"{key}={setting_text(run.settings[key])}" for key in set_here]
        if len(own) > _MOST_SETTINGS:
            own[_MOST_SETTINGS:] = [f"(+{len(own) - _MOST_SETTINGS})"]
        step = f"{run.step}/{run.steps}" if run.steps else None
        rows.append([os.path.relpath(run.path), run.state, step, run.best_loss, " ".join(own)])
    print_table(rows)
    for run in (run for run in found if run.state == "damaged"):
        log.warning(printable(run.message))


@app.command()
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A run folder or a recipe.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[OVERRIDE]...", help="For B, if it is a recipe.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two runs or recipes: what changes results, and what doesn't."""
    from treadle.reports.comparison import Side, compare
    from treadle.reports.tables import print_table, setting_text

    found = compare(Side.read(a), Side.read(b, overrides or ()))
    if as_json:
        print_json(
            {
                kind: {key: {"a": old, "b": new} for key, (old, new) in pairs.items()}
                for kind, pairs in found.items()
            }
        )
        return
    if not found["results"]:
        print(
            "No setting that changes results differs." if any(found.values()) else "No differences."
        )
    headings = {
        "results": "Changes results:",
        "environment": "Software and hardware, which may change results:",
        "operational": "Doesn't change results, beyond rounding:",
    }
    for kind, pairs in found.items():
        if pairs:
            print(headings[kind])
            rows = [
                [k, setting_text(old), "→", setting_text(new)] for k, (old, new) in pairs.items()
            ]
            print_table(rows, indent="  ")


@app.command()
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
    from treadle.reports.page import write_page
    from treadle.reports.summary import Summary, runs_in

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
    for run in (run for run in found if run.state == "damaged"):
        log.warning(run.message)
    write_page(output, found[0].path.name if len(found) == 1 else f"{len(found)} runs", found)
    if as_json:
        print_json({"report": output.absolute(), "runs": [run.path for run in found]})
    else:
        print(output)


@app.command()
def replay(
    run: RunArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="Operational ones, such as launcher=local."),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Stop at this step.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a run again from its folder, and say if it is identical. Exits with 1 if it isn't."""
    from treadle.provenance.replay import replay as run_again

    verdict = run_again(run_folder(run), steps, overrides or ())
    if as_json:
        print_json({"identical": verdict.identical, **dataclasses.asdict(verdict)})
        raise typer.Exit(int(not verdict.identical))
    if verdict.differences:
        print(f"The replay first differs at step {verdict.step}:")
        for name, (old, new) in verdict.differences.items():
            print(f"  {name}: {old!r} then, {new!r} now")
    elif verdict.changed_inputs:
        print(f"The run's inputs have changed, though that doesn't show by step {verdict.step}.")
    else:
        print(f"The replay is identical through step {verdict.step}: {verdict.compared} values.")
    if causes := [*verdict.changed_inputs, *verdict.drift]:
        print("Despite:" if verdict.identical else "What drifted:", *causes, sep="\n  ")
    elif verdict.differences:
        print("Nothing on record has drifted. Look for unseeded randomness or an edited record.")
    raise typer.Exit(int(not verdict.identical))


@app.command()
def lock(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Write RECIPE.lock: the settings, versions and fingerprints that --locked insists on."""
    from treadle.config.resolved import Config
    from treadle.job import Job
    from treadle.provenance.lock import write

    print(write(Job(Config.resolve(recipe, overrides or ())), recipe))


@app.command()
def sync(
    run: RunArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="Of callbacks, such as a tracker's project."),
    ] = None,
) -> None:
    """Send a finished or killed run to its trackers, from metrics.jsonl."""
    from treadle import registry
    from treadle.config.resolved import Config
    from treadle.plan import Plan

    folder = run_folder(run)
    if folder.is_held():
        raise Refused(f"{run} is running, and reports to its trackers itself. Sync it afterwards.")
    for line in (
        line for line in overrides or () if not line.lstrip("+~").startswith("callbacks.")
    ):
        raise Refused(f"{line}: only callbacks can be overridden here.")
    stored = folder.config()
    # A run that was trained without the usual tracker can be sent to it all the same.
    usual = registry.default_for("callbacks", stored.tree).items()
    added = [f"callbacks.{k}={plugin}" for k, plugin in usual if k not in stored.tree["callbacks"]]
    tree = stored.tree | {
        "callbacks": stored.override([*added, *(overrides or ())]).tree["callbacks"]
    }
    plan = Plan.of(Config(tree, stored.source, stored.sources_in))
    for name, callback in plan.callbacks.items():
        if place := callback.sync(folder, plan):
            print(f"{name}: {place}")
