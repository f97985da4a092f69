"""Packs whole records into rows of one length, and shuffles them without keeping any state.

Records of equal length are interchangeable, so rows are planned from the counts of lengths alone:
a *pattern* such as (500, 300, 225) is repeated until one of its lengths runs out. Each epoch then
deals the records of each length anew. Runs resume by index: any change to the patterns changes the
data of every run in progress.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from treadle.data import Shuffle

_SLACKS = (0.0, 0.03, 0.06, 0.09, 0.12, 0.15, 0.18, 0.21)
_FULL_ENOUGH = 0.99


class Bins:
    """Which records share each row. One of length 0 is left out, and none may exceed `room`."""

    def __init__(self, lengths: NDArray[np.int64], room: int) -> None:
        self._counts = np.bincount(lengths, minlength=room + 1)
        self._by_length = np.argsort(lengths.astype(np.min_scalar_type(room)), kind="stable")
        self._first_of_length = np.cumsum(self._counts) - self._counts
        self._slots: list[list[tuple[int, int]]] = []
        """For each pattern: its lengths, each with how many such records earlier slots take."""
        taken: Counter[int] = Counter()
        repeats = []
        for pattern, rows in _best_patterns(self._counts):
            self._slots.append([])
            repeats.append(rows)
            for length in pattern:
                self._slots[-1].append((length, taken[length]))
                taken[length] += rows
        self._edges = [0, *accumulate(repeats)]

    def __len__(self) -> int:
        return self._edges[-1]

    def records(self, index: int, seed: int) -> list[int]:
        """The records of one row. Indices past the end continue in new epochs."""
        epoch, place = divmod(index, len(self))
        row = Shuffle(len(self), seed, epoch)[place]
        pattern = bisect_right(self._edges, row) - 1
        repeat = row - self._edges[pattern]
        found = []
        for length, earlier in self._slots[pattern]:
            among_equals = Shuffle(int(self._counts[length]), seed, epoch)[earlier + repeat]
            found.append(int(self._by_length[self._first_of_length[length] + among_equals]))
        return found


def _best_patterns(counts: NDArray[np.int64]) -> list[tuple[list[int], int]]:
    """Each pattern, and how many rows have it. `counts[n]` records have the length n.

    Where only two or three fit in a row, exact fits use up the short records too soon. Leaving
    some slack in early rows can then save rows in all.
    """
    room, tokens = len(counts) - 1, int(counts @ np.arange(len(counts)))
    plans: dict[int, list[tuple[list[int], int]]] = {}
    for slack in _SLACKS:
        patterns = list(_patterns(counts, int(slack * room)))
        total = sum(rows for _, rows in patterns)
        plans.setdefault(total, patterns)
        if (total - 1) * room * _FULL_ENOUGH <= tokens:
            break
    return plans[min(plans)]


def _patterns(counts: NDArray[np.int64], slack: int) -> Iterator[tuple[list[int], int]]:
    left = counts.copy()
    left[0] = 0
    while left.any():
        pattern = _fill_row(left.copy(), slack)
        uses = Counter(pattern)
        rows = min(int(left[length]) // times for length, times in uses.items())
        for length, times in uses.items():
            left[length] -= rows * times
        yield pattern, rows


def _fill_row(left: NDArray[np.int64], slack: int) -> list[int]:
    """The longest record, and others beside it that leave as little room as can be found."""
    room, pattern = len(left) - 1, list[int]()
    while len(lengths := np.flatnonzero(left[: room + 1])):
        chosen = _next_length(lengths, left, room, slack) if pattern else int(lengths[-1])
        pattern.append(chosen)
        left[chosen] -= 1
        room -= chosen
    return pattern


def _next_length(lengths: NDArray[np.intp], left: NDArray[np.int64], room: int, slack: int) -> int:
    """One that fills the room, alone or with one more. Failing that, one that leaves a choice."""
    shortest, longest = int(lengths[0]), int(lengths[-1])
    if longest >= room - slack or room < 2 * shortest:
        return longest
    # The most plentiful of the exact pairs, so that many different lengths remain for later rows.
    plenty = np.minimum(left[lengths], left[room - lengths])
    plenty[2 * lengths == room] //= 2
    if plenty.any():
        return int(lengths[plenty.argmax()])
    if room >= 3 * shortest:
        return int(lengths[lengths <= room - 2 * shortest][-1])
    # At most two more fit: take the first of the fullest pair.
    partners = np.concatenate(([0], lengths))[np.searchsorted(lengths, room - lengths, "right")]
    return int(lengths[(lengths + partners).argmax()])
