"""Turns documents into token stores, and token stores into samples. Nothing here imports torch."""

from treadle.data.cache import digest, drafted, locked, remembered
from treadle.data.documents import DocumentDataset
from treadle.data.packing import Joined, Packed, TokenStream
from treadle.data.parts import MAX_DOCUMENT_BYTES, Document, Part, Skipped
from treadle.data.preparation import prepare_data
from treadle.data.progress import Progress
from treadle.data.splits import SPLITS, Ratios, Splitter

__all__ = [
    "MAX_DOCUMENT_BYTES", "SPLITS", "Document", "DocumentDataset", "Joined", "Packed", "Part",
    "Progress", "Ratios", "Skipped", "Splitter", "TokenStream", "digest", "drafted", "locked",
    "prepare_data", "remembered",
]  # fmt: skip
