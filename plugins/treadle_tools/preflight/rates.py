"""The learning rate of each step, and whether a branch's goes on from its parent's."""

from __future__ import annotations

import contextlib
import re
import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from treadle.contracts.component import Finding
from treadle.errors import Refused
from treadle.redaction import is_url
from treadle.store.checkpoints.catalog import SavedCheckpoint
from treadle.store.folder import RunFolder
from treadle_tools.phases.start import parent_of

if TYPE_CHECKING:
    from treadle.plan.plan import Plan

_SLIGHT = 0.1
"""A change in the rate of less than this share of its peak is neither a fall nor a jump."""


def own_rate(plan: Plan, step: int) -> float:
    assert plan.steps is not None
    return plan.optimizer.lr * plan.schedule.factor(step, plan.steps)


def history(plan: Plan) -> tuple[int, Callable[[int], float]]:
    """The first step whose rate is known, and the rate by step: up to a branch, the parent's."""
    inherited: dict[int, float] = {}
    if branched := plan.start.step:
        with contextlib.suppress(Refused):  # The parent may be gone by now.
            inherited = {s: r for s, r in _recorded(parent_of(plan)).items() if s <= branched}
    steps = sorted(inherited)

    def rate(step: int) -> float:
        if step > branched or not steps:
            return own_rate(plan, step)
        return inherited[steps[min(bisect_left(steps, step), len(steps) - 1)]]

    return steps[0] if steps else branched + 1, rate


def _recorded(parent: SavedCheckpoint) -> dict[int, float]:
    """The rates that its run logged up to it. Of a remote run, checkpoints hold the only ones."""
    folder = RunFolder(parent.path.parent.parent)
    rows = [*folder.iter_metrics("train/lr"), {"step": parent.step, **parent.metrics}]
    for checkpoint in folder.checkpoints.list():
        with contextlib.suppress(Refused):
            rows.append({"step": checkpoint.step, **checkpoint.metrics})
    return {r["step"]: r["train/lr"] for r in rows if "train/lr" in r and r["step"] <= parent.step}


def jump(plan: Plan, parent: SavedCheckpoint) -> Iterator[Finding]:
    """Warn if the parent's rate had fallen, and the child's is far above where it ended."""
    if not (rates := _recorded(parent)) or plan.steps is None:
        return
    assert plan.run.parent is not None
    last, following = rates[max(rates)], own_rate(plan, parent.step + 1)
    peak = max(rates.values())
    has_fallen = last < (1 - _SLIGHT) * peak or parent.manifest["final"]
    if not has_fallen or following - last <= _SLIGHT * max(peak, following):
        return
    message = (
        f"its learning rate ended at {last:.3g}, and jumps to {following:.3g} at step "
        f"{parent.step + 1:,}. The loss will rise before it falls again."
    )
    fell_after = max(step for step, rate in rates.items() if rate == peak)
    folder = RunFolder(parent.path.parent.parent)
    saved = [c.step for c in folder.checkpoints.list() if c.step <= fell_after < parent.step]
    if saved:
        run = _remote_run(plan.run.parent) if is_url(plan.run.parent) else folder.path
        message += f" Its checkpoint of step {saved[-1]:,} is from before the decay."
        yield Finding(
            "warning", "run.parent", message, shlex.quote(f"run.parent={run}:{saved[-1]}")
        )
        return
    if fell_after < parent.step:
        message += (
            f" It kept no checkpoint from before the decay, which followed step {fell_after:,}."
        )
    message += " A run that takes only the weights warms up again."
    yield Finding("warning", "run.parent", message, "run.inherit=weights")


def _remote_run(parent: str) -> str:
    return re.sub(r"(/checkpoints/step-\d+)?/?(:(last|best|\d+))?$", "", parent, count=1)
