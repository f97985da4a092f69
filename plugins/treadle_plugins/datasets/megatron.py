"""Tokens that Megatron-LM or NeMo prepared, used where they lie."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from treadle import (
    Codec,
    Dataset,
    Finding,
    LocalPath,
    Prepared,
    Refused,
    Samples,
    Split,
    Window,
    Workspace,
    is_url,
)
from treadle.data import Ratios, Splitter
from treadle_plugins.datasets.files import Selection, find, key_of, printable
from treadle_plugins.datasets.megatron_index import Pair
from treadle_plugins.datasets.token_index import default_splitter, gathered, indexed, opened

if TYPE_CHECKING:
    from treadle import Plan


@dataclass(kw_only=True)
class Megatron(Dataset):
    """Trains on existing `.bin` and `.idx` pairs, with the tokenizer that made them.

    The tokens aren't copied. They are read once, to check their ids and to split them by hash.
    """

    paths: Sequence[LocalPath] = ()
    """Prefixes such as `corpus_text_document`, either file of a pair, folders or patterns."""
    split: Ratios | None = None
    """The shares of train, validation and optionally test, as in `99990,8,2`. By default 1% of the
    documents are for validation, and more in a small corpus."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        if plan.prepared is not None:
            return
        key = f"{key_of(self, plan)}.paths"
        try:
            self._pairs()
        except Refused as error:
            yield Finding("error", key, str(error).removeprefix("data.paths: "))
        if plan.tokenizer.fits and self is plan.data:
            message = "it learns from text, but the data is already tokenized."
            yield Finding("error", "tokenizer", message, "tokenizer=hf tokenizer.path=FOLDER")

    def estimate(self, bytes_per_token: float) -> Mapping[str, tuple[float, float, float]]:
        tokens = sum(p.tokens.stat().st_size / np.dtype(p.dtype).itemsize for p in self._pairs())
        splitter = Splitter.of(self.split) if self.split else Splitter.default(None)
        train, validation = splitter.shares()
        return {"data": (1.0, tokens * train, tokens * validation)}

    def _pairs(self) -> list[Pair]:
        if not self.paths:
            raise Refused("data.paths: name the pairs, as in data.paths=corpus_text_document")
        prefixes = []
        for source in self.paths:
            if is_url(source):
                raise Refused("data.paths: tokens are read in place, so download the pairs first.")
            if any(Path(source + suffix).is_file() for suffix in (".bin", ".idx")):
                prefixes.append(source)
            else:
                files = find(source, Selection(include=["*.bin", "*.idx"]), "data.paths")
                prefixes += [str(file.path.with_suffix("")) for file in files]
        return [Pair.at(prefix) for prefix in dict.fromkeys(prefixes)]

    def prepare(self, codec: Codec, workspace: Workspace) -> Prepared:
        pairs = self._pairs()
        if not workspace.earlier:
            for pair in pairs:
                pair.confirm_whole()
        shard, shards = workspace.shard or (0, 1)
        splitter, own = self._splitter(pairs), pairs[shard::shards]
        records = [indexed(pair, splitter, workspace.cache) for pair in own]
        return gathered(
            records, codec, _unlisted(own, [sum(r["tokens"].values()) for r in records])
        )

    def _splitter(self, pairs: Sequence[Pair]) -> Splitter:
        if self.split:
            return Splitter.of(self.split)
        many = sum(pair.count for pair in pairs) > Splitter.FEW_DOCUMENTS
        return Splitter.default(None) if many else default_splitter(pairs)

    def open(
        self, prepared: Prepared, codec: Codec, split: Split, window: Window, seed: int
    ) -> Samples:
        return opened(prepared, codec, split, window, seed)


def _unlisted(pairs: Sequence[Pair], used: Sequence[int]) -> Iterator[str]:
    for pair, count in zip(pairs, used, strict=True):
        if rest := pair.tokens.stat().st_size // np.dtype(pair.dtype).itemsize - count:
            name = printable(pair.tokens)
            yield f"Skipped tokens of {name} that its .idx doesn't list: {rest:,}."
