"""Stored chats or pairs as samples: each whole, unless it is longer than a sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle import Codec, Sample, Samples
from treadle.data import Arrays, StoredRecords
from treadle_plugins.datasets.chats.bins import Bins

Cut: TypeAlias = Callable[[Arrays, int], Arrays | None]
"""Shortens a record to at most so many tokens, or gives None to drop it."""


@dataclass(frozen=True)
class Overlong:
    """What becomes of the records that don't fit."""

    total: int
    cut: int
    dropped: int
    longest: int


def through_last_target(record: Arrays, start: int, stop: int) -> Arrays | None:
    """A stretch of a record without what follows its last target, or None if it has no target."""
    if not len(targets := np.flatnonzero(record["mask"][start:stop])):
        return None
    return {name: array[start : start + targets[-1] + 1] for name, array in record.items()}


def fitted_lengths(
    lengths: NDArray[np.int64], record_at: Callable[[int], Arrays], room: int, cut: Cut
) -> tuple[NDArray[np.int64], Overlong]:
    """The lengths once records are cut to fit, with 0 for those that are dropped."""
    fitted, too_long = lengths.copy(), np.flatnonzero(lengths > room)
    for index in too_long:
        kept = cut(record_at(int(index)), room)
        fitted[index] = len(kept["tokens"]) if kept else 0
    dropped = int((fitted == 0).sum())
    longest = int(lengths.max(initial=0))
    return fitted, Overlong(len(lengths), len(too_long) - dropped, dropped, longest)


class Packing:
    """One split in rows of `room` tokens. It is the same for every seed."""

    def __init__(self, records: StoredRecords, room: int, cut: Cut) -> None:
        self._records, self._room, self._cut = records, room, cut
        lengths, self.overlong = fitted_lengths(records.lengths, records.__getitem__, room, cut)
        self.bins = Bins(lengths, room)

    def record(self, index: int) -> Arrays:
        record = self._records[index]
        fitted = record if len(record["tokens"]) <= self._room else self._cut(record, self._room)
        assert fitted is not None, "a dropped record is in no row"
        return fitted


class PackedRecords(Samples):
    def __init__(self, packing: Packing, codec: Codec, seed: int) -> None:
        self._packing, self._codec, self._seed = packing, codec, seed

    def __len__(self) -> int:
        return len(self._packing.bins)

    def __getitem__(self, index: int) -> Sample:
        if index < 0 or not len(self):
            raise IndexError(f"there is no sample {index} in a split of {len(self)}")
        records = [*map(self._packing.record, self._packing.bins.records(int(index), self._seed))]
        extras = {name: np.concatenate([each[name] for each in records]) for name in records[0]}
        tokens = extras.pop("tokens").astype(np.int64)
        if "side" in extras:  # Each side of a pair is a document of its own.
            starts = np.flatnonzero(np.diff(extras["side"], prepend=1))
        else:
            starts = np.cumsum([0, *(len(each["tokens"]) for each in records[:-1])])
        size = int(self._token_bytes[tokens[extras["mask"] == 1]].sum())
        return Sample(tokens, starts, "data", size, extras)

    @cached_property
    def _token_bytes(self) -> NDArray[np.int64]:
        return self._codec.token_bytes()
