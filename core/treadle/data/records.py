"""The base of datasets whose documents have more to them than text, such as chats."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from treadle.contracts.dataset import Prepared, Samples, Split, Window
from treadle.contracts.tokenizer import Codec
from treadle.data.documents import DocumentDataset
from treadle.data.parts import Arrays, Record, RecordEncoder
from treadle.data.store import Store


class StoredRecords:
    """One split's records, in the order of the corpus."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        lengths = [store.lengths() for store in stores]
        self._edges = [0, *accumulate(map(len, lengths))]
        self.lengths = np.concatenate([np.zeros(0, np.int64), *lengths])
        """How many tokens each record has."""

    def __getitem__(self, index: int) -> Arrays:
        number = bisect_right(self._edges, index) - 1
        return self._stores[number].document(index - self._edges[number])


@dataclass(kw_only=True)
class RecordDataset(DocumentDataset):
    """Yields `Record`s as its documents and encodes them itself. It inherits storage and splits."""

    @abstractmethod
    def encoder(self, codec: Codec) -> RecordEncoder: ...

    @abstractmethod
    def open(
        self, prepared: Prepared, codec: Codec, split: Split, window: Window, seed: int
    ) -> Samples:
        """Make samples of what `stored` gives."""

    def rewrite_record(self, record: Record, rewrite: Callable[[str], str]) -> Record | None:
        """The record with `rewrite` applied to each of its texts, or None if that can't be done."""
        return record if rewrite(record.text) == record.text else None

    def compared_text(self, record: Record) -> str:
        """What filters tell duplicates by."""
        return record.text

    def stored(self, prepared: Prepared, codec: Codec, split: Split) -> StoredRecords:
        return StoredRecords(self._stores(prepared, codec, split))

    def _record_encoder(self, codec: Codec) -> RecordEncoder:
        return self.encoder(codec)
