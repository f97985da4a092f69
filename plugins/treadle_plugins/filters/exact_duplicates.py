"""Documents that are the same, byte for byte."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from treadle import DuplicateFilter


@dataclass(kw_only=True)
class ExactDuplicates(DuplicateFilter):
    """Keeps the first of the documents that have the very same text."""

    def sketch(self, text: str) -> bytes:
        return xxh3_128_digest(text.encode())

    def originals(self, sketches: NDArray[np.uint8], held: int) -> NDArray[np.int64]:
        hashes = sketches.view("V16").ravel()
        _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
        originals = firsts[groups].astype(np.int64)
        originals[:held] = np.arange(held)
        return originals
