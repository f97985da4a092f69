"""`treadle diff`."""

from __future__ import annotations

from typing import Annotated

import typer

from treadle_tools.commands.arguments import (
    JsonOption,
    print_json,
)


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A run folder or a recipe.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[OVERRIDE]...", help="For B, if it is a recipe.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two runs or recipes: what changes results, and what doesn't."""
    from treadle_tools.reports.comparison import Side, compare
    from treadle_tools.reports.tables import print_table, setting_text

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
