"""The plugin kind `task`: a benchmark, for `treadle eval --task` and the `benchmarks` callback."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from treadle.contracts.component import Component

if TYPE_CHECKING:
    from treadle_tools.benchmarking.scorer import Scorer


@dataclass(frozen=True, kw_only=True)
class ItemResult:
    """How a model did on one item.

    A metric is the sum of the items' values over the sum of their weights. If its name ends in
    `perplexity`, it is e to that power.
    """

    values: Mapping[str, float]
    weights: Mapping[str, float] = field(default_factory=dict)
    """Those that aren't 1, such as an item's bytes for bits per byte."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """JSON values to save with the item, such as what the model wrote."""


@dataclass(frozen=True)
class TaskResult:
    items: Sequence[ItemResult]
    """The same items in the same order for every model, so that results can be paired."""
    totals: Mapping[str, float] = field(default_factory=dict)
    """Metrics that are no such ratios, as BLEU is not. They get no standard error."""


class Task(Component, ABC):
    """Asks a model questions and marks the answers. It knows nothing of batches or ranks."""

    def load(self) -> None:
        """Read and check the items, before any model is loaded. It may be called again."""

    @abstractmethod
    def metric_names(self) -> Sequence[str]:
        """After `load`: the metrics that `score` gives, the main one first."""

    @abstractmethod
    def score(self, scorer: Scorer) -> TaskResult:
        """After `load`. All ranks run this, and must ask the same: use no unseeded randomness."""
