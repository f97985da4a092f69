"""A prepared dataset's sources, each split of which can be read in part at any size."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.dataset import Dataset, Prepared, Samples, Split, Window
from treadle.contracts.phases import Mixture
from treadle.contracts.tokenizer import Codec
from treadle.data import SPLITS, Joined, Packed, RecordDataset, TokenStream
from treadle.data.store import Store

_LONGEST_STRETCH = 2**16
_FEWEST_STRETCHES = 16
_LONGEST_FOLLOWED = 2**22
"""How far past a stretch its last document is followed. A longer one counts as that long."""


@dataclass(frozen=True)
class Stretch:
    """Consecutive tokens of a split."""

    tokens: NDArray[np.integer[Any]]
    starts: NDArray[np.integer[Any]]
    """The positions in `tokens` at which a document begins."""
    stop: int | None = None
    """Where in the split it ends, if that is known."""
    ends_split: bool = False

    def whole_documents(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where the documents start and stop that lie wholly in it."""
        edges = self.starts.astype(np.int64)
        if self.ends_split:
            edges = np.append(edges, len(self.tokens))
        return edges[:-1], edges[1:]


class SplitReader(ABC):
    """One split of one source."""

    tokens: int
    documents: int | None = None
    """None if the dataset doesn't say."""
    is_exact: bool = True
    """Whether `tokens` is a count, and not an estimate."""

    @abstractmethod
    def stretches(self, budget: int) -> Iterator[Stretch]:
        """The whole split, or about `budget` tokens from all over it. The same on each call."""

    def lengths(self, stretch: Stretch) -> NDArray[np.int64]:
        """Of the documents that begin in `stretch`. Empty if they can't be told."""
        return np.zeros(0, np.int64)


class _StreamReader(SplitReader):
    def __init__(self, stream: TokenStream, documents: int | None) -> None:
        self._stream = stream
        self.tokens, self.documents = len(stream), documents

    def stretches(self, budget: int) -> Iterator[Stretch]:
        if self.tokens <= budget:
            yield self._read(0, self.tokens)
            return
        count = min(max(-(-budget // _LONGEST_STRETCH), _FEWEST_STRETCHES), budget)
        for number in range(count):
            start = self.tokens * number // count
            yield self._read(start, start + budget // count)

    def _read(self, start: int, stop: int) -> Stretch:
        return Stretch(*self._stream.read(start, stop), stop, ends_split=stop == self.tokens)

    def lengths(self, stretch: Stretch) -> NDArray[np.int64]:
        """The last one is followed to its end, or else long documents would be missed."""
        if not len(stretch.starts):
            return np.zeros(0, np.int64)
        assert stretch.stop is not None
        end = len(stretch.tokens) + self._next_start(stretch.stop) - stretch.stop
        return np.diff(stretch.starts.astype(np.int64), append=end).astype(np.int64)

    def _next_start(self, position: int) -> int:
        limit = min(position + _LONGEST_FOLLOWED, self.tokens)
        for start in range(position, limit, _LONGEST_STRETCH):
            _, starts = self._stream.read(start, min(start + _LONGEST_STRETCH, limit))
            if len(starts):
                return start + int(starts[0])
        return limit


class _SampleReader(SplitReader):
    """For a dataset that shows nothing but its samples, which may begin and end anywhere."""

    is_exact = False

    def __init__(self, samples: Samples, window: Window) -> None:
        self._samples, self._overlap = samples, window.overlap
        some = range(min(len(samples), _FEWEST_STRETCHES))
        self._mean = max(sum(len(self._read(index).tokens) for index in some) / len(some), 1)
        self.tokens = round(len(samples) * self._mean)

    def stretches(self, budget: int) -> Iterator[Stretch]:
        count = len(self._samples) if self.tokens <= budget else int(budget / self._mean) + 1
        return map(self._read, range(min(count, len(self._samples))))

    def _read(self, index: int) -> Stretch:
        sample = self._samples[index]
        shared = 0 if "mask" in sample.extras else self._overlap
        return Stretch(sample.tokens[shared:], sample.starts[sample.starts >= shared] - shared)


@dataclass(frozen=True)
class Source:
    name: str
    splits: Mapping[Split, SplitReader]
    """Those that aren't empty."""
    prepared: Prepared | None = None
    """Its own, unless it is part of a mixture that doesn't keep them apart."""
    has_records: bool = False


def sources_of(
    dataset: Dataset, prepared: Prepared, codec: Codec, window: Window, path: Sequence[str] = ()
) -> Iterator[Source]:
    """Named as in the metrics: `web/news` in a blend of blends, and `data` outside a blend."""
    if isinstance(dataset, Mixture):
        for name, member in sorted(dataset.sources.items()):
            own, _ = dataset.part(name, prepared, 0)
            yield from sources_of(member, own, codec, window, (*path, name))
        return
    name = "/".join(path) or "data"
    if isinstance(dataset, RecordDataset):  # Opening it would plan the rows of every record.
        yield Source(name, _stored_splits(prepared), prepared, has_records=True)
        return
    opened = {split: dataset.open(prepared, codec, split, window, 0) for split in SPLITS}
    parts: dict[str, dict[Split, SplitReader]] = {}
    for split, samples in opened.items():
        for part, own_samples in samples.sources().items():
            if len(own_samples):
                parts.setdefault(part, {})[split] = _reader(own_samples, window, None)
    for part, splits in parts.items():
        yield Source("/".join((*path, part)), splits)
    if not parts:
        splits = {
            split: _reader(samples, window, _documents(prepared, split))
            for split, samples in opened.items()
            if len(samples)
        }
        yield Source(name, splits, prepared)


def _reader(samples: Samples, window: Window, documents: int | None) -> SplitReader:
    if isinstance(samples, Packed):
        return _StreamReader(samples._stream, documents)
    reader = _SampleReader(samples, window)
    reader.documents = documents
    return reader


def _stored_splits(prepared: Prepared) -> dict[Split, SplitReader]:
    found: dict[Split, SplitReader] = {}
    for split in SPLITS:
        own = [info for info in prepared.stores if info.split == split]
        stream = Joined([Store(info, prepared.details["tokenizer"]) for info in own])
        if len(stream):
            found[split] = _StreamReader(stream, _documents(prepared, split))
    return found


def _documents(prepared: Prepared, split: Split) -> int | None:
    """From the token stores, or from the indexes of token files that are read in place."""
    if prepared.stores:
        return sum(store.documents for store in prepared.stores if store.split == split)
    try:
        return sum(int(index["documents"][split]) for index in prepared.details["pairs"])
    except (LookupError, TypeError):
        return None


def divide(budget: int, readers: Sequence[SplitReader]) -> dict[SplitReader, int]:
    """Equal parts of `budget`. What a small split doesn't need goes to the larger ones."""
    parts = {}
    for done, reader in enumerate(sorted(readers, key=lambda reader: reader.tokens)):
        parts[reader] = min(reader.tokens, max(budget // (len(readers) - done), 1024))
        budget -= parts[reader]
    return parts
