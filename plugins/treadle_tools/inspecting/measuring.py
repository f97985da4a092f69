"""Measures a split from the stretches of it that are read: lengths, bytes and repeats."""

from __future__ import annotations

import heapq
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from treadle.contracts.tokenizer import Codec
from treadle_tools.inspecting.sources import SplitReader, Stretch

LONG_LINE = 30
"""Shorter lines, such as `end` or `}`, repeat in any corpus, and aren't counted."""

_DECODED_AT_ONCE = 2**16
_EXCERPT = 400
_JUDGED = 2000
"""A document is judged repetitive by so many characters at its start, if it has as many."""
_REPETITIVE = 0.1
_MOST_LINES = 10
_MOST_DOCUMENTS = 3


@dataclass
class Repeats:
    """What the splits that share it have had so far. A repeat is any copy after the first."""

    documents: set[int] = field(default_factory=set)
    lines: Counter[str] = field(default_factory=Counter)

    def commonest_lines(self) -> list[dict[str, Any]]:
        common = self.lines.most_common(_MOST_LINES)
        return [{"text": line[:_EXCERPT], "count": count} for line, count in common if count > 1]


class Measurement:
    """Of one split. `has_records` counts a line once in each document: a pair has two prompts."""

    def __init__(self, codec: Codec, repeats: Repeats, has_records: bool) -> None:
        self._codec, self._repeats, self._has_records = codec, repeats, has_records
        self._counts: Counter[str] = Counter()
        self._first: str | None = None
        self._repetitive: list[tuple[float, str]] = []

    def of(self, reader: SplitReader, budget: int, token_bytes: NDArray[Any]) -> dict[str, Any]:
        """As JSON values. What can't be told is None."""
        counts, unknown = self._counts, _unknown_id(self._codec)
        lengths = [np.zeros(0, np.int64)]
        for stretch in reader.stretches(budget):
            lengths.append(reader.lengths(stretch))
            counts["tokens"] += len(stretch.tokens)
            counts["starts"] += len(stretch.starts)
            for ids in _blocks(stretch.tokens):
                counts["bytes"] += int(token_bytes.take(ids).sum())
                if unknown is not None:
                    counts["unknown"] += int(np.count_nonzero(ids == unknown))
            self._count_documents(stretch)
            self._count_text(stretch)
        is_whole = budget >= reader.tokens
        tokens = counts["tokens"] if is_whole else reader.tokens
        documents = reader.documents
        if documents is None and counts["starts"]:
            documents = round(counts["starts"] * tokens / max(counts["tokens"], 1))
        is_estimated = {
            "documents": reader.documents is None and not (is_whole and reader.is_exact),
            "tokens": not reader.is_exact,
        }
        return {
            "documents": documents,
            "tokens": tokens,
            "estimated": [name for name, is_so in is_estimated.items() if is_so],
            "tokens_read": counts["tokens"],
            "lengths": _lengths(np.concatenate(lengths)),
            "bytes_per_token": self._share("bytes", "tokens"),
            "unknown": None if unknown is None else self._share("unknown", "tokens"),
            "repeated_documents": self._share("repeated documents", "documents"),
            "repeated_lines": self._share("repeated lines", "lines"),
            "first": self._first if reader.is_exact else None,
            "repetitive": [{"text": text, "compressed": size} for size, text in self._repetitive],
        }

    def _share(self, part: str, whole: str) -> float | None:
        return self._counts[part] / self._counts[whole] if self._counts[whole] else None

    def _count_documents(self, stretch: Stretch) -> None:
        seen = self._repeats.documents
        before = len(seen)
        starts, stops = stretch.whole_documents()
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            seen.add(xxh3_64_intdigest(stretch.tokens[start:stop].astype(np.uint32).data))
        self._counts["documents"] += len(starts)
        self._counts["repeated documents"] += len(starts) - (len(seen) - before)

    def _count_text(self, stretch: Stretch) -> None:
        seen = self._repeats.lines
        edges = sorted({0, *stretch.starts.tolist(), len(stretch.tokens)})
        for start, stop in pairwise(edges):
            blocks = _blocks(stretch.tokens[start:stop])
            text = "".join(self._codec.decode(ids.tolist()) for ids in blocks)
            if self._first is None:
                self._first = text[:_EXCERPT]
            self._judge(text)
            lines = [line for line in map(str.strip, text.split("\n")) if len(line) >= LONG_LINE]
            if self._has_records:
                lines = list(dict.fromkeys(lines))
            before = len(seen)
            seen.update(lines)
            self._counts["lines"] += len(lines)
            self._counts["repeated lines"] += len(lines) - (len(seen) - before)

    def _judge(self, text: str) -> None:
        """Keep the few texts that compress best, such as rows of zeros."""
        if len(text) < _JUDGED:
            return
        raw = text[:_JUDGED].encode(errors="replace")
        if (size := len(zlib.compress(raw, 1)) / len(raw)) < _REPETITIVE:
            known = {excerpt: ratio for ratio, excerpt in self._repetitive}
            known.setdefault(text[:_EXCERPT], size)
            pairs = [(ratio, excerpt) for excerpt, ratio in known.items()]
            self._repetitive = heapq.nsmallest(_MOST_DOCUMENTS, pairs)


def _blocks(tokens: NDArray[Any]) -> Iterator[NDArray[Any]]:
    for start in range(0, len(tokens), _DECODED_AT_ONCE):
        yield tokens[start : start + _DECODED_AT_ONCE]


def _lengths(lengths: NDArray[np.int64]) -> dict[str, Any] | None:
    """`histogram[k]` counts the documents with at least 2^k tokens, and fewer than 2^(k+1)."""
    if not len(lengths):
        return None
    shares = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
    values = np.quantile(lengths, list(shares.values()), method="inverted_cdf")
    powers = np.log2(np.maximum(lengths, 1)).astype(np.int64)
    return {
        **dict(zip(shares, map(int, values), strict=True)),
        "histogram": np.bincount(powers).tolist(),
    }


def _unknown_id(codec: Codec) -> int | None:
    """The contract has no role for it, so it is known only for a `tokenizer.json`."""
    definition = getattr(codec, "definition", None)
    if definition is None or (token := getattr(definition, "unknown_token", None)) is None:
        return None
    found: int = definition.ids[token]
    return None if found in (codec.special.start, codec.special.end) else found
