"""Metrics with their standard errors, from the results of single items.

For n items with values v and weights w, the delta method gives:

    metric           R = sum(v) / sum(w)
    item's effect    e = (v - R w) / mean(w)
    standard error   sqrt(sum(e²) / (n (n - 1)))

With all w = 1 that is the usual standard error of a mean. A perplexity is exp(R), and its effects
are exp(R) e. Two models' difference has the effects e₁ - e₂, so what makes an item hard for both
cancels out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.task import TaskResult


@dataclass(frozen=True)
class Estimate:
    """A metric. What doesn't apply, or isn't finite, is None."""

    value: float | None
    stderr: float | None
    difference: float | None = None
    """From the first model's value."""
    difference_stderr: float | None = None


@dataclass(frozen=True, kw_only=True)
class TaskScores:
    """How one model did on one task."""

    metrics: dict[str, Estimate]
    """The main one first."""
    n: int
    """The number of items."""
    cut: int
    """How many prompts were cut to fit the model."""


def estimates(
    names: Sequence[str], result: TaskResult, baseline: TaskResult | None = None
) -> dict[str, Estimate]:
    found = {}
    for name in names:
        value, effects = _measure(name, result)
        difference = spread = math.nan
        if baseline is not None:
            other, other_effects = _measure(name, baseline)
            difference = value - other
            if len(effects) == len(other_effects):
                spread = _standard_error(effects - other_effects)
        figures = (value, _standard_error(effects), difference, spread)
        found[name] = Estimate(*(each if math.isfinite(each) else None for each in figures))
    return found


def _measure(name: str, result: TaskResult) -> tuple[float, NDArray[np.float64]]:
    """A metric, and each item's effect on it. Items that lack the metric don't count."""
    if name in result.totals:
        return result.totals[name], np.empty(0)
    items = [item for item in result.items if name in item.values]
    values = np.array([item.values[name] for item in items], np.float64)
    weights = np.array([item.weights.get(name, 1) for item in items], np.float64)
    if not weights.sum() or not np.isfinite(values).all():
        return math.nan, np.empty(0)
    ratio = float(values.sum() / weights.sum())
    effects = (values - ratio * weights) / weights.mean()
    if name.endswith("perplexity"):
        return (math.exp(ratio), math.exp(ratio) * effects) if ratio < 300 else (math.inf, effects)
    return ratio, effects


def _standard_error(effects: NDArray[np.float64]) -> float:
    count = len(effects)
    return math.sqrt(float(effects @ effects) / (count * (count - 1))) if count > 1 else math.nan
