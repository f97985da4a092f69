"""Turns documents into token stores, and token stores into samples. Nothing here imports torch."""

from treadle.data.cache import digest, drafted, locked, remembered
from treadle.data.documents import DocumentDataset, filter_together
from treadle.data.packing import Joined, Packed, TokenStream
from treadle.data.parts import (
    MAX_DOCUMENT_BYTES,
    Arrays,
    Document,
    Part,
    Record,
    RecordEncoder,
    Skipped,
    document_room,
)
from treadle.data.preparation import prepare_data
from treadle.data.progress import Progress
from treadle.data.records import RecordDataset, StoredRecords
from treadle.data.shuffle import Shuffle
from treadle.data.splits import SPLITS, Ratios, Splitter

__all__ = [
    "MAX_DOCUMENT_BYTES", "SPLITS", "Arrays", "Document", "DocumentDataset", "Joined", "Packed",
    "Part", "Progress", "Ratios", "Record", "RecordDataset", "RecordEncoder", "Shuffle", "Skipped",
    "Splitter", "StoredRecords", "TokenStream", "digest", "document_room", "drafted",
    "filter_together", "locked", "prepare_data", "remembered",
]  # fmt: skip
