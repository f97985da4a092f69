"""The planner's results as lines of text."""

from collections.abc import Iterator, Mapping
from typing import Any

from treadle_tools.preflight.resources import size

_HEADINGS = ("Layout", "Micro-batch", "Recompute", "Memory", "Sent a step", "Idle", "Step")


def lines(planned: Mapping[str, Any]) -> Iterator[str]:
    if not (fit := planned["fit"]):
        yield "No layout fits on these devices. Try more of them, or a shorter train.seq_len."
        return
    rows = [_HEADINGS, *map(_cells, fit)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield "The fastest layouts that fit, with the figures of one rank:"
    for name, *figures in rows:
        aligned = (cell.rjust(width) for cell, width in zip(figures, widths[1:], strict=True))
        yield "  ".join([name.ljust(widths[0]), *aligned])
    assumed = planned["assumed"]
    teraflops = assumed["flops"] / 1e12
    inside, between = assumed["inside"] / 1e9, assumed["between"] / 1e9
    yield (
        f"Times are estimates, not measurements. They assume {teraflops:,.4g} TFLOP/s a device,\n"
        f"and {inside:g} GB/s within a node and {between:g} between nodes (--links)."
    )
    yield f"Best: {' '.join(fit[0]['overrides'])}"


def _cells(row: Mapping[str, Any]) -> tuple[str, ...]:
    reshard = ", no reshard" if row["keeps_gathered"] else ""
    return (
        row["layout"] + reshard,
        str(row["micro_batch"]),
        row["recompute"],
        size(row["memory"]),
        size(row["sent"]),
        f"{row['idle']:.0%}",
        f"~{row['seconds']:,.3g} s",
    )
