"""Decides which documents stay, from the notes on all of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.filter import DuplicateFilter
from treadle.data import Part
from treadle_tools.preparing.filtering.scanning import folder_of, read_notes
from treadle_tools.preparing.filtering.steps import Source, Step, is_held_out


@dataclass(eq=False)
class Verdicts:
    """The fate of each document of a part. `scanning` says what the arrays hold."""

    source: Source
    part: Part
    folder: Path
    first: int
    """The number of its first document, counting through all the sources."""
    stopped: NDArray[np.uint16]
    originals: NDArray[np.int64] = field(init=False)
    """For a duplicate, the number of the document that it repeats. For any other, -1."""

    def __post_init__(self) -> None:
        self.originals = np.full(len(self.stopped), -1)

    def notes(self, name: str) -> NDArray[Any]:
        return np.concatenate(list(read_notes(self.folder, name)))


def decide(sources: Sequence[Source], cache: Path) -> list[Verdicts]:
    """The verdicts on each part that has documents, in the order of the corpus."""
    parts, count = [], 0
    for source in sources:
        for part in source.parts:
            folder = folder_of(source, part, cache)
            if stopped := list(read_notes(folder, "stopped")):
                parts.append(Verdicts(source, part, folder, count, np.concatenate(stopped)))
                count += len(parts[-1].stopped)
    for step in _in_order(sources):
        if isinstance(step.filter, DuplicateFilter):
            _remove_duplicates(step, [each for each in parts if step in each.source.steps])
    return parts


def _in_order(sources: Sequence[Source]) -> Iterator[Step]:
    """A blend's filters come after those of each of its sources."""
    order: TopologicalSorter[Step] = TopologicalSorter()
    for source in sources:
        order.add(source.steps[0])
        for earlier, later in pairwise(source.steps):
            order.add(later, earlier)
    return iter(order.static_order())


def _remove_duplicates(step: Step, parts: Sequence[Verdicts]) -> None:
    assert isinstance(step.filter, DuplicateFilter)
    # Held-out documents go first, so that it is the training copy that is removed.
    parts = sorted(parts, key=lambda each: not is_held_out(each.part))
    left = [np.flatnonzero(each.stopped > each.source.steps.index(step)) for each in parts]
    if not (count := sum(map(len, left))):
        return
    held = sum(len(at) for each, at in zip(parts, left, strict=True) if is_held_out(each.part))
    with step.blamed("in `originals`"):
        originals = np.asarray(step.filter.originals(_sketches(step, parts, count), held))
        own = np.arange(count)
        if originals.shape != own.shape or (originals > own).any() or (originals < 0).any():
            raise ValueError("it must give each row its own index, or that of an earlier row")
        if (originals[:held] != own[:held]).any() or (originals[originals] != originals).any():
            raise ValueError("it removed a held-out row, or one that it named as an original")
    numbers = np.concatenate([each.first + at for each, at in zip(parts, left, strict=True)])
    start = 0
    for each, at in zip(parts, left, strict=True):
        rows = slice(start, start := start + len(at))
        is_copy = originals[rows] != own[rows]
        each.stopped[at[is_copy]] = each.source.steps.index(step)
        each.originals[at[is_copy]] = numbers[originals[rows][is_copy]]


def _sketches(step: Step, parts: Sequence[Verdicts], count: int) -> NDArray[np.uint8]:
    """Those of the `count` documents that are left. They are gathered in place, to save memory."""
    table = np.zeros((0, 0), np.uint8)
    filled = 0
    for each in parts:
        index, start = each.source.steps.index(step), 0
        pieces = read_notes(each.folder, "stopped"), read_notes(each.folder, f"sketches-{index}")
        for stopped_in_scan, sketches in zip(*pieces, strict=True):
            stopped = each.stopped[start : (start := start + len(stopped_in_scan))]
            if len(left := sketches[stopped[stopped_in_scan > index] > index]):
                if not filled:
                    table = np.empty((count, left.shape[1]), np.uint8)
                table[filled : (filled := filled + len(left))] = left
    return table
