"""`treadle sync`."""

from __future__ import annotations

from typing import Annotated

import typer

from treadle.errors import Refused
from treadle_tools.commands.arguments import (
    RunArgument,
    run_folder,
)


def sync(
    run: RunArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="Of callbacks, such as a tracker's project."),
    ] = None,
) -> None:
    """Send a finished or killed run to its trackers, from metrics.jsonl."""
    from treadle.config import registry
    from treadle.config.resolved import Config
    from treadle.plan.plan import Plan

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
