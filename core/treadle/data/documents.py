"""The base of every dataset that consists of text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from treadle import tools
from treadle.contracts.dataset import (
    Dataset,
    FitSample,
    Prepared,
    Samples,
    Split,
    Window,
    Workspace,
)
from treadle.contracts.filter import Filter
from treadle.contracts.tokenizer import Codec
from treadle.data.cache import digest
from treadle.data.packing import Joined, Packed
from treadle.data.parts import Document, Part, RecordEncoder
from treadle.data.splits import Ratios
from treadle.data.store import Store
from treadle.errors import Refused


@dataclass(kw_only=True)
class DocumentDataset(Dataset):
    """A dataset that yields text, and inherits storage, splits, packing and shuffling.

    Implement `documents`. For a large corpus add `version`, or implement `parts` instead.
    """

    split: Ratios | None = None
    """The shares of train, validation and optionally test, as in `90,5,5`. By default 1% of the
    documents are for validation, and more in a small corpus."""
    filters: dict[str, Filter] = field(default_factory=dict)
    """What cleans the documents, in this order: `+data.filters.NAME=near_duplicates`."""

    def documents(self) -> Iterable[Document]:
        """Yield the same strings in the same order each time. Empty ones and None are skipped.

        This may run in a forked process, so open files and connections here.
        """
        raise Refused(f"data: {type(self).__name__} must define `documents` or `parts`.")

    def version(self) -> str | None:
        """Something cheap that changes whenever the documents do, such as a database's revision.

        With None, every `prepare` reads and hashes the documents to see whether they have changed.
        """
        return None

    def parts(self, workspace: Workspace) -> Sequence[Part]:
        """The corpus in stretches that are read in parallel, and cached each on its own."""
        if (version := self.version()) is None:
            key = tools.corpus.content_hash(Part(key=str, documents=self.documents))
        else:
            settings = tools.corpus.settings_without_filters(self)
            key = digest(type(self).__qualname__, repr(sorted(settings.items())), version)
        return [Part(key=lambda: key, documents=self.documents)]

    def fit_sample(self, workspace: Workspace, max_bytes: int) -> FitSample:
        return tools.corpus.fit_sample(self, workspace, max_bytes)

    def prepare(self, codec: Codec, workspace: Workspace) -> Prepared:
        return tools.corpus.prepare(self, codec, workspace, self._record_encoder(codec))

    def open(
        self, prepared: Prepared, codec: Codec, split: Split, window: Window, seed: int
    ) -> Samples:
        return Packed(Joined(self._stores(prepared, codec, split)), codec, window, seed)

    def _record_encoder(self, codec: Codec) -> RecordEncoder | None:
        return None

    def _stores(self, prepared: Prepared, codec: Codec, split: Split) -> list[Store]:
        tokenizer = prepared.details["tokenizer"]
        if tokenizer != codec.fingerprint():
            raise Refused(
                "tokenizer: the token stores were made with another tokenizer. Prepare the data "
                "again with this one."
            )
        return [Store(info, tokenizer) for info in prepared.stores if info.split == split]


def filter_together(
    sources: Mapping[str, tuple[DocumentDataset, Mapping[str, Filter]]], workspace: Workspace
) -> Mapping[str, DocumentDataset]:
    """Copies to `prepare`, after each one's own filters and then those given, all by dotted key."""
    return tools.corpus.filter_together(sources, workspace)
