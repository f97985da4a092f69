"""How much held-out text also occurs in the training text.

A passage is `PASSAGE` consecutive tokens, or a whole document that is shorter. The held-out
passages are hashed and kept, and the training text streams past them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.tokenizer import Codec
from treadle_tools.inspecting.sources import SplitReader, Stretch

PASSAGE = 50

_BLOCK = 2**16
_BASE = 0x9E3779B97F4A7C15
_SIEVE_BITS = 24
_EXAMPLES = 3
_EXAMPLE_TOKENS = 200

Hashes: TypeAlias = NDArray[np.uint64]
Positions: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True)
class Overlap:
    share: float
    """Of the held-out tokens that were read, those in a passage that training has too."""
    examples: list[str]
    """The starts of the longest such stretches."""


def find_overlaps(
    held_out: Mapping[SplitReader, int], training: Mapping[SplitReader, int], codec: Codec
) -> dict[SplitReader, Overlap]:
    """Each mapping says how many tokens to read of a split."""
    if not held_out:
        return {}
    stretches = {reader: list(reader.stretches(budget)) for reader, budget in held_out.items()}
    hashed = [h for own in stretches.values() for each in own for h, _, _ in _passages(each)]
    wanted = np.unique(np.concatenate(hashed))
    # Most hashes stop at a table of the wanted ones' top bits, which is faster than a search.
    shift = np.uint64(64 - _SIEVE_BITS)
    sieve = np.zeros(2**_SIEVE_BITS, np.bool_)
    sieve[wanted >> shift] = True
    is_found = np.zeros(len(wanted), np.bool_)
    for reader, budget in training.items():
        for stretch in reader.stretches(budget):
            for hashes, _, _ in _passages(stretch):
                likely = np.sort(hashes[sieve.take((hashes >> shift).view(np.int64))])
                places = np.minimum(wanted.searchsorted(likely), len(wanted) - 1)
                is_found[places[wanted[places] == likely]] = True
    found = wanted[is_found]
    return {reader: _overlap(own, found, codec) for reader, own in stretches.items()}


def _overlap(stretches: list[Stretch], found: Hashes, codec: Codec) -> Overlap:
    shared = []
    for stretch in stretches:
        for start, stop in _covered(stretch, found):
            shared.append(stretch.tokens[start:stop])
    longest = sorted(shared, key=len, reverse=True)[:_EXAMPLES]
    examples = dict.fromkeys(codec.decode(ids[:_EXAMPLE_TOKENS].tolist()) for ids in longest)
    total = sum(len(stretch.tokens) for stretch in stretches)
    return Overlap(sum(map(len, shared)) / max(total, 1), list(examples))


def _covered(stretch: Stretch, found: Hashes) -> Positions:
    """The start and stop of each run of tokens that the `found` passages cover."""
    opened = np.zeros(len(stretch.tokens) + 1, np.int64)
    if len(found):
        for hashes, starts, stops in _passages(stretch):
            is_hit = found[np.minimum(found.searchsorted(hashes), len(found) - 1)] == hashes
            np.add.at(opened, starts[is_hit], 1)
            np.add.at(opened, stops[is_hit], -1)
    is_covered = opened.cumsum() > 0
    return np.flatnonzero(np.diff(is_covered, prepend=False)).reshape(-1, 2)


def _passages(stretch: Stretch) -> Iterator[tuple[Hashes, Positions, Positions]]:
    """The hash, start and stop of every passage, a block at a time.

    With sums[k] = Σ_{i<k} (token[i] + 1) · B^(i+1) modulo 2^64, the tokens from a up to b have the
    hash (sums[b] - sums[a]) · B^-a, which doesn't depend on where they lie.
    """
    powers, inverses = _powers()
    firsts, ends = stretch.whole_documents()
    is_short = ends - firsts < PASSAGE
    firsts, ends = firsts[is_short], ends[is_short]
    for offset in range(0, len(stretch.tokens), _BLOCK):
        ids = stretch.tokens[offset : offset + _BLOCK + PASSAGE - 1].astype(np.uint64)
        sums = np.zeros(len(ids) + 1, np.uint64)
        np.cumsum((ids + np.uint64(1)) * powers[1 : len(ids) + 1], out=sums[1:])
        count = max(len(ids) - PASSAGE + 1, 0)
        starts = np.arange(offset, offset + count)
        yield (sums[PASSAGE:] - sums[:count]) * inverses[:count], starts, starts + PASSAGE
        own = slice(*firsts.searchsorted([offset, offset + _BLOCK]))
        a, b = firsts[own] - offset, ends[own] - offset
        yield (sums[b] - sums[a]) * inverses[a], firsts[own], ends[own]


@cache
def _powers() -> tuple[Hashes, Hashes]:
    """B^i and B^-i modulo 2^64, for each position in a block."""

    def powers_of(base: int) -> Hashes:
        factors = np.full(_BLOCK + PASSAGE, base, np.uint64)
        factors[0] = 1
        return factors.cumprod()

    return powers_of(_BASE), powers_of(pow(_BASE, -1, 2**64))
