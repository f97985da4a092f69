"""What a model predicts for the last tokens of many sequences, with the work divided by rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.nn import Batch, Head
from treadle_tools.benchmarking.passes import Passes
from treadle_tools.benchmarking.prefix_rows import Row, pack

TOKENS_AT_ONCE = {"cuda": 8192, "cpu": 1024}
_LOGITS_AT_ONCE = {"cuda": 1024, "cpu": 256}
_ROOM = 384
"""Rows are short, because masked attention still costs the square of a row's length."""


@dataclass(frozen=True)
class Query:
    ids: list[int]
    targets: int
    """How many of the last ids to predict. At least one id comes before them."""


@dataclass(frozen=True)
class Prediction:
    log_probs: NDArray[np.float64]
    """Of each target."""
    likeliest: NDArray[np.int64]
    """The id that the model would have put in each target's place."""


def predict(passes: Passes, queries: Sequence[Query]) -> list[Prediction]:
    """All ranks give the same queries, and get all the answers."""
    inputs = [query.ids[:-1] for query in queries]
    rows = pack(inputs, _ROOM, passes.takes_masks, passes.window)
    starts = [0, *accumulate(query.targets for query in queries)]
    found: list[tuple[list[int], list[float], list[int]]] = []
    batches = list(_batches(rows, TOKENS_AT_ONCE[passes.device.type]))
    for batch in passes.share(batches, filler=[Row([0], [0])]):
        found += _run(passes, batch, queries, starts)
    log_probs, likeliest = np.full(starts[-1], np.nan), np.full(starts[-1], -1)
    for of_rank in passes.peers.gather(found):
        for numbers, values, ids in of_rank:
            log_probs[numbers], likeliest[numbers] = values, ids
    assert (likeliest >= 0).all(), "the engine didn't pass every token to Root.instead_of_loss"
    return [Prediction(log_probs[a:b], likeliest[a:b]) for a, b in pairwise(starts)]


def _batches(rows: Sequence[Row], tokens: int) -> Iterator[list[Row]]:
    """Rows of like length, so that little is padding."""
    batch: list[Row] = []
    for row in sorted(rows, key=lambda row: -len(row.tokens)):
        longest = len(batch[0].tokens) if batch else 0
        if (len(batch) + 1) * longest > tokens or len(row.tokens) < 0.75 * longest:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _run(
    passes: Passes, rows: Sequence[Row], queries: Sequence[Query], starts: Sequence[int]
) -> list[tuple[list[int], list[float], list[int]]]:
    """For the targets that this rank sees: their numbers, log-probabilities and likeliest ids."""
    length = -(-len(rows[0].tokens) // passes.length_unit) * passes.length_unit
    wanted: list[tuple[int, int, int]] = []
    for index, row in enumerate(rows):
        for number, path in row.paths.items():
            ids, count = queries[number].ids, queries[number].targets
            places = [index * length + place for place in path[-count:]]
            wanted += zip(places, ids[-count:], range(*starts[number : number + 2]), strict=True)
    found = []

    def read(head: Head, hidden: Tensor, part: Batch) -> None:
        table = torch.tensor(wanted, dtype=torch.int64, device=hidden.device).view(-1, 3)
        own_places = part.extras["place"].flatten()
        places, targets, numbers = table[torch.isin(table[:, 0], own_places)].T
        # Choices that part at one token need its logits only once.
        distinct, which = places.unique(return_inverse=True)
        states = hidden.flatten(0, 1)[torch.searchsorted(own_places, distinct)]
        size = _LOGITS_AT_ONCE[hidden.device.type]
        for first in range(0, len(states), size):
            logits = head.logits(states[first : first + size])
            here = (first <= which) & (which < first + size)
            lines = which[here] - first
            log_probs = logits.log_softmax(1)[lines, targets[here]]
            likeliest = logits.max(1).indices[lines]
            found.append((numbers[here].tolist(), log_probs.tolist(), likeliest.tolist()))

    def padded(lists: Sequence[list[int]]) -> Tensor:
        whole = [values + [0] * (length - len(values)) for values in lists]
        return torch.tensor(whole, device=passes.device)

    mask = None
    if not all(row.is_plain for row in rows):
        columns = torch.arange(length, device=passes.device)
        # Padding sees itself, as attention to nothing would give NaN.
        ends = padded([row.ends() for row in rows]).maximum(columns + 1)
        mask = (columns[:, None] < ends[:, None, :]).tril()
    tokens, positions = padded([row.tokens for row in rows]), padded([r.positions for r in rows])
    passes.run(tokens, positions, mask, read)
    return found
