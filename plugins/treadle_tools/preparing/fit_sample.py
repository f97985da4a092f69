"""Draws the text that a tokenizer is fitted on."""

import heapq
from collections.abc import Sequence
from itertools import count

from treadle.contracts.dataset import FitSample
from treadle.data.cache import digest
from treadle.data.parts import Part, Skipped, contents
from treadle.data.splits import Splitter, place

_MOST_PARTS = 128
_READ_PER_BYTE_KEPT = 32


def draw(parts: Sequence[Part], splitter: Splitter, max_bytes: int) -> FitSample:
    """The training documents with the lowest hashes, out of parts from all over the corpus."""
    chosen = [part for part in parts if part.split in (None, "train")]
    if len(chosen) > _MOST_PARTS:
        chosen = [chosen[i * len(chosen) // _MOST_PARTS] for i in range(_MOST_PARTS)]
    key = digest([(part.key(), part.split) for part in chosen], splitter.key(), max_bytes)
    return FitSample(key, lambda: _lowest(chosen, splitter, max_bytes))


def _lowest(parts: Sequence[Part], splitter: Splitter, max_bytes: int) -> list[str]:
    heap: list[tuple[int, int, int, str]] = []
    serial, kept, ceiling = count(), 0, 2**64
    allowance = max(max_bytes, 2**25) * _READ_PER_BYTE_KEPT
    for index, part in enumerate(parts):
        floor = allowance - allowance // (len(parts) - index)
        for content in contents(part):
            if isinstance(content, Skipped):
                continue
            for split, text, hashed in place(content, splitter, part):
                if split == "train" and hashed < ceiling:
                    raw = text.encode()[:max_bytes]
                    entry = (-hashed, next(serial), len(raw), raw.decode(errors="ignore"))
                    heapq.heappush(heap, entry)
                    kept += len(raw)
            while heap and kept - heap[0][2] >= max_bytes:
                kept -= heapq.heappop(heap)[2]
                ceiling = -heap[0][0]
            allowance -= len(content.raw)
            if allowance < floor:
                break
    return [entry[3] for entry in sorted(heap, reverse=True)]
