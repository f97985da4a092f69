"""The `data` slot. Most plugins subclass `treadle.data.DocumentDataset` and only yield text."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.component import Component
from treadle.contracts.tokenizer import Codec

Split: TypeAlias = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class Window:
    """How an objective wants the stream of tokens cut."""

    length: int
    overlap: int = 0
    """How many tokens a sample shares with the one before it: 1 for next-token prediction."""


@dataclass(frozen=True)
class Sample:
    tokens: NDArray[np.integer[Any]]
    """`Window.length` ids, or fewer at the end of a split."""
    starts: NDArray[np.integer[Any]]
    """The ascending positions in `tokens` at which a document begins."""
    source: str
    bytes: int
    """The size in UTF-8 of the text of `tokens[Window.overlap:]`, or of its targets."""
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """More arrays with an entry for each token. With `mask`, the documents are whole and are kept
    apart, and only the tokens at which it is 1 are targets."""


class Samples(ABC):
    """One split, cut into windows and shuffled. It holds no position and no generator."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples in one epoch. An empty split has 0."""

    @abstractmethod
    def __getitem__(self, index: int) -> Sample:
        """A pure function of the seed and `index`. Indices past the end continue in new epochs."""

    def sources(self) -> Mapping[str, Samples]:
        """The named parts of a mixture, each of which is validated on its own."""
        return {}

    def epochs(self, count: int) -> Mapping[str, float]:
        """How many times the first `count` samples go through each source."""
        return {"data": count / max(len(self), 1)}


@dataclass(frozen=True)
class StoreInfo:
    path: str
    split: Split
    documents: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """What `Dataset.prepare` made. It reaches each rank as JSON."""

    fingerprint: str
    """A hash of the content and settings behind the samples, and of no path or time."""
    stores: tuple[StoreInfo, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else `Dataset.open` needs, as JSON values."""
    notes: tuple[str, ...] = ()
    """Sentences for the user, such as how many rows were skipped."""


@dataclass(frozen=True, kw_only=True)
class Workspace:
    """Where and how to prepare. Only `earlier` changes the result."""

    cache: Path
    workers: int = 1
    shard: tuple[int, int] | None = None
    """(I, N): do only share I of N, counted from 0. A later unsharded call does the rest."""
    earlier: bool = False
    """Give what was prepared from these sources before the dataset's reading was corrected, so that
    a run can finish as it began. A dataset that was never corrected ignores this."""


@dataclass(frozen=True)
class FitSample:
    """Training text for a tokenizer to fit on."""

    key: str
    """A hash that changes when the documents would."""
    documents: Callable[[], Iterable[str]]


class Dataset(Component, ABC):
    """Is prepared once, outside any process group, and then opened by every rank."""

    @abstractmethod
    def prepare(self, codec: Codec, workspace: Workspace) -> Prepared:
        """Do all slow work, caching it. With nothing changed, a second call returns at once."""

    @abstractmethod
    def open(
        self, prepared: Prepared, codec: Codec, split: Split, window: Window, seed: int
    ) -> Samples:
        """Open a split, quickly, without reading the sources."""

    def adapt(self, codec: Codec) -> Codec:
        """The codec for the run to keep and export: the same ids, with a chat template, say."""
        return codec

    def fit_sample(self, workspace: Workspace, max_bytes: int) -> FitSample | None:
        """About `max_bytes` from across the training split, or None if the data has no text."""
        return None

    def estimate(self, bytes_per_token: float) -> Mapping[str, tuple[float, float, float]]:
        """Each source's share of the samples, training tokens and validation tokens, roughly.

        It is for checks before `prepare`, so it takes under a second, and downloads and writes
        nothing. A dataset that is no mixture has the one source `data`. Empty means unknown.
        """
        return {}
