"""Documents that mostly repeat themselves."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from treadle import Filter
from treadle_plugins.filters.words import ngrams

_BLOCK = 2**15
"""Repeats are sought within this many bytes, or any long file of code would count as repetitive."""


@dataclass(kw_only=True)
class Repetition(Filter):
    """Removes documents that mostly repeat themselves, such as rows of zeros or a looping phrase.

    It knows nothing of words or lines, so it treats prose, code and Chinese alike. Indentation
    doesn't count.
    """

    max_share: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The largest share of a document's stretches of `span` bytes that may be repeats."""
    span: Annotated[int, Field(ge=4, le=256)] = 32
    """How many bytes must recur to count as a repeat."""

    def keep(self, text: str) -> bool:
        return self.repeated_share(text) <= self.max_share

    def repeated_share(self, text: str) -> float:
        raw = np.frombuffer(b" ".join(text.encode().split()), np.uint8)
        stretches = repeats = 0
        for start in range(0, len(raw), _BLOCK):
            hashes = np.sort(ngrams(raw[start : start + _BLOCK].astype(np.uint64), self.span))
            stretches += len(hashes)
            repeats += int(np.count_nonzero(hashes[1:] == hashes[:-1]))
        return repeats / max(stretches, 1)
