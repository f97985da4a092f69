"""Documents that are nearly the same, found by MinHash and locality-sensitive hashing."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from rensa import RMinHash
from xxhash import xxh3_64_intdigest

from treadle import DuplicateFilter, Workspace
from treadle_plugins.filters import words

SLOTS = 128
_DEPTH = 16
"""How many earlier documents of each band's bucket are compared. It keeps the time linear."""
_MIXER = np.uint32(0x9E3779B1)


@dataclass(kw_only=True)
class NearDuplicates(DuplicateFilter):
    """Removes each document that is nearly the same as an earlier one that stays.

    Similarity is the Jaccard index of two documents' sets of word n-grams, ignoring case, spacing
    and punctuation. Each Chinese character counts as a word.
    """

    threshold: Annotated[float, Field(ge=0.5, le=1)] = 0.8
    """Copies this similar are found 99 times in 100. Similarity is estimated, so at 0.8 those of
    0.72 are found half the time, and those of 0.6 next to never."""
    ngram: Annotated[int, Field(ge=1)] = 5
    """How many words an n-gram has. A shorter document must match in its punctuation too."""

    def version(self, workspace: Workspace) -> str:
        return words.VERSION

    def sketch(self, text: str) -> bytes:
        """One byte for each slot of the MinHash. Unlike slots agree by chance only once in 256."""
        grams = words.ngrams(words.word_hashes(text), self.ngram)
        if not len(grams):
            whole = "".join(text.casefold().split()).encode()
            grams = np.array([xxh3_64_intdigest(whole)], np.uint64)
        bounds = np.array([0, len(grams)], np.uint64)
        matrix = RMinHash.digest_matrix_from_flat_token_hashes(grams, bounds, SLOTS, 0)
        slots = np.array(matrix.to_rows()[0], np.uint32)
        return (slots * _MIXER >> 24).astype(np.uint8).tobytes()

    def originals(self, sketches: NDArray[np.uint8], held: int) -> NDArray[np.int64]:
        # The slots that agree are binomial, with a deviation of sqrt(SLOTS * s * (1 - s)) at the
        # similarity s. 99% of the pairs at the threshold lie above 2.33 deviations below the mean.
        deviation = math.sqrt(SLOTS * self.threshold * (1 - self.threshold))
        enough = math.floor(SLOTS * self.threshold - 2.33 * deviation)
        previous = _previous_in_bands(sketches, _band_width(self.threshold))
        originals = np.arange(len(sketches), dtype=np.int64)
        for row in held + np.flatnonzero(previous[:, held:].max(axis=0) >= 0):
            # Only a document that stays counts, or a chain of small edits would join unlike texts.
            candidates = originals[_neighbours(previous, int(row))]
            agreeing = (sketches[candidates] == sketches[row]).sum(axis=1)
            if agreeing.max() >= enough:
                originals[row] = candidates[agreeing.argmax()]
        return originals


def _band_width(threshold: float) -> int:
    """The widest bands with which 99.5% of the pairs at the threshold agree in some whole band.

    With bands of w slots, a pair of similarity s is missed (1 - s**w) ** (SLOTS // w) of the time.
    """
    return max(w for w in range(1, 9) if (1 - threshold**w) ** (SLOTS // w) < 0.005)


def _previous_in_bands(sketches: NDArray[np.uint8], width: int) -> NDArray[np.int32]:
    """For each band and row, the nearest earlier row that is the same in that band, or -1."""
    previous = np.full((SLOTS // width, len(sketches)), -1, np.int32)
    padded = np.zeros((len(sketches), 8), np.uint8)
    buckets = padded.view(np.uint64).ravel()
    for band, links in enumerate(previous):
        padded[:, :width] = sketches[:, band * width : (band + 1) * width]
        order = np.argsort(buckets, kind="stable")
        in_order = buckets[order]
        follows = in_order[1:] == in_order[:-1]
        links[order[1:][follows]] = order[:-1][follows]
    return previous


def _neighbours(previous: NDArray[np.int32], row: int) -> list[int]:
    """Earlier rows that share a band with this one."""
    found: set[int] = set()
    for band, earlier in enumerate(previous[:, row].tolist()):
        for _ in range(_DEPTH):
            if earlier < 0:
                break
            found.add(earlier)
            earlier = previous.item(band, earlier)
    return sorted(found)
