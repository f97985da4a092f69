"""`treadle replay`."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from treadle_tools.commands.arguments import (
    JsonOption,
    RunArgument,
    print_json,
    run_folder,
)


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
    from treadle_tools.provenance.replay import replay as run_again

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
