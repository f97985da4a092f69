"""Packs sequences into rows in which a beginning that several share is computed once.

In sorted order, each sequence shares the most with the one before it, so a row holds only each
one's new tokens. That is a prefix tree in depth-first order. For "a b c", "a b d e" and "f":

    tokens      a b c d e f
    positions   0 1 2 2 3 0
    ends        5 5 3 5 5 6      token i sees token j if j <= i < ends[j]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Row:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """By a sequence's number, where in the row each of its tokens is."""

    def ends(self) -> list[int]:
        """For each token, the first later one that doesn't follow from it."""
        ends, path = [len(self.tokens)] * len(self.tokens), list[int]()
        for index, position in enumerate(self.positions):
            for finished in path[position:]:
                ends[finished] = index
            del path[position:]
            path.append(index)
        return ends

    @property
    def is_plain(self) -> bool:
        """Whether it is a single sequence, for which the usual causal mask is right."""
        return self.positions[-1] == len(self.tokens) - 1


def pack(
    sequences: Sequence[list[int]], room: int, branches: bool = True, window: float = math.inf
) -> list[Row]:
    """Each row has at most `room` tokens besides those of its first sequence.

    Without `branches` all rows are plain. Attention counts its `window` in places of the row, and
    not in positions. So tokens are shared only where all of the new sequence lies in one window.
    """
    rows: list[Row] = []
    last: list[int] = []
    path: list[int] = []
    capacity = 0
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        ids, used = sequences[number], len(rows[-1].tokens) if rows else 0
        shared = _shared_length(last, ids)
        if 0 < shared < len(ids) and branches and used + len(ids) - shared - path[0] > window:
            shared = 0
        fits = used + len(ids) - shared <= capacity if branches else shared == used
        if not rows or not fits:
            rows.append(Row())
            shared, used, capacity = 0, 0, len(ids) + room
        row = rows[-1]
        row.tokens += ids[shared:]
        row.positions += range(shared, len(ids))
        last, path = ids, [*path[:shared], *range(used, len(row.tokens))]
        row.paths[number] = path
    return rows


def _shared_length(first: list[int], second: list[int]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
