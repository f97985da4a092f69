"""Tokens that Megatron-LM or NeMo prepared, used where they lie."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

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
)
from treadle.data import SPLITS, Joined, Packed, Progress, Ratios, Splitter, digest, drafted, locked
from treadle_plugins.datasets.files import File, Selection, find, key_of
from treadle_plugins.datasets.megatron_index import Pair

if TYPE_CHECKING:
    from treadle import Plan

_FORMAT = 1
_BLOCK_DOCUMENTS = 2**16
_BLOCK_TOKENS = 2**24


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
            if any(Path(source + suffix).is_file() for suffix in (".bin", ".idx")):
                prefixes.append(source)
            else:
                files = find(source, Selection(include=["*.bin", "*.idx"]), "data.paths")
                prefixes += [str(file.path.with_suffix("")) for file in files]
        return [Pair.at(prefix) for prefix in dict.fromkeys(prefixes)]

    def prepare(self, codec: Codec, workspace: Workspace) -> Prepared:
        pairs = self._pairs()
        splitter = Splitter.of(self.split) if self.split else _default_splitter(pairs)
        shard, shards = workspace.shard or (0, 1)
        records = [_indexed(pair, splitter, workspace.cache) for pair in pairs[shard::shards]]
        for record in records:
            if record["lowest"] < 0 or record["highest"] >= codec.size:
                raise Refused(
                    f"tokenizer: {record['bin']} holds ids from {record['lowest']} to "
                    f"{record['highest']}, but the tokenizer has {codec.size:,}. Name the one that "
                    "made the file: tokenizer=hf tokenizer.path=FOLDER_OR_HUB_NAME"
                )
        return Prepared(
            fingerprint=digest(codec.fingerprint(), [(r["content"], r["tokens"]) for r in records]),
            details={"pairs": records, "tokenizer": codec.fingerprint()},
            notes=tuple(_notes(records, codec)),
        )

    def open(
        self, prepared: Prepared, codec: Codec, split: Split, window: Window, seed: int
    ) -> Samples:
        if prepared.details["tokenizer"] != codec.fingerprint():
            raise Refused("tokenizer: the data was prepared for another tokenizer.")
        streams = [_Selected(record, split) for record in prepared.details["pairs"]]
        return Packed(Joined(streams), codec, window, seed)


def _notes(records: list[dict[str, Any]], codec: Codec) -> Iterator[str]:
    totals = (f"{sum(record['tokens'][split] for record in records):,} {split}" for split in SPLITS)
    yield f"Tokens in the .bin files: {', '.join(totals)}."
    for record in records:
        if codec.special.end is not None and record["usual_end"] not in (None, codec.special.end):
            yield (
                f"The documents of {record['bin']} don't end with the tokenizer's end token "
                f"({codec.special.end}): they lack one, or another tokenizer made them."
            )


def _documents(pair: Pair) -> Iterator[tuple[int, int, NDArray[np.uint32]]]:
    """Each document's position, hash and ids. The hash doesn't depend on the type of the file."""
    for first in range(0, pair.documents, _BLOCK_DOCUMENTS):
        edges = pair.edges(first, min(first + _BLOCK_DOCUMENTS, pair.documents)).tolist()
        origin, block = 0, np.empty(0, "<u4")
        for start, stop in pairwise(edges):
            if stop > origin + len(block):
                end = min(max(start + _BLOCK_TOKENS, stop), edges[-1])
                origin, block = start, pair.read(start, end).astype("<u4")
            if stop > start:
                ids = block[start - origin : stop - origin]
                yield start, xxhash.xxh3_64_intdigest(ids.data), ids


def _default_splitter(pairs: list[Pair]) -> Splitter:
    if sum(pair.documents for pair in pairs) > Splitter.FEW_DOCUMENTS:
        return Splitter.default(None)
    sizes: Counter[int] = Counter()
    for pair in pairs:
        for _, hashed, ids in _documents(pair):
            sizes[hashed] += len(ids)
    return Splitter.default(sizes)


def _indexed(pair: Pair, splitter: Splitter, cache: Path) -> dict[str, Any]:
    files = [File.at(pair.tokens), File.at(pair.index)]
    key = digest(_FORMAT, [file.signature for file in files], splitter.key())
    folder = (cache / "megatron" / key).absolute()
    if not folder.is_dir():
        with locked(folder, f"indexing {pair.tokens.name}"):
            if not folder.is_dir():
                with drafted(folder, key) as draft:
                    _write_index(pair, splitter, draft)
                    for file in files:
                        file.confirm_unchanged()
    record: dict[str, Any] = json.loads((folder / "index.json").read_bytes())
    return record | {"folder": str(folder), "bin": str(pair.tokens), "bytes": files[0].size}


def _write_index(pair: Pair, splitter: Splitter, folder: Path) -> None:
    """For each split, where its documents lie in the `.bin` and where they come in the split."""
    tokens, documents = dict.fromkeys(SPLITS, 0), dict.fromkeys(SPLITS, 0)
    content = xxhash.xxh3_128()
    ends: Counter[int] = Counter()
    width = np.dtype(pair.dtype).itemsize
    total = pair.tokens.stat().st_size
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(f"Indexing {pair.tokens.name}", total))
        sinks = {
            name: stack.enter_context((folder / name).open("wb"))
            for split in SPLITS
            for name in (f"{split}.sources", f"{split}.offsets")
        }
        lowest = highest = 0
        for start in range(0, total // width, _BLOCK_TOKENS):
            block = pair.read(start, min(start + _BLOCK_TOKENS, total // width))
            lowest, highest = min(lowest, int(block.min())), max(highest, int(block.max()))
        for start, hashed, ids in _documents(pair):
            held = len(ids) // 20 if splitter.cut else 0
            stretches = [(splitter.split_of(hashed), start, len(ids) - held)]
            if held:
                stretches.append(("validation", start + len(ids) - held, held))
            for split, position, length in stretches:
                sinks[f"{split}.sources"].write(position.to_bytes(8, "little"))
                sinks[f"{split}.offsets"].write(tokens[split].to_bytes(8, "little"))
                tokens[split] += length
                documents[split] += 1
            content.update(hashed.to_bytes(8, "little"))
            ends[int(ids[-1])] += 1
            progress.update(start * width)
        for split in SPLITS:
            sinks[f"{split}.offsets"].write(tokens[split].to_bytes(8, "little"))
    record = {
        "format": _FORMAT,
        "dtype": pair.dtype,
        "tokens": tokens,
        "documents": documents,
        "lowest": lowest,
        "highest": highest,
        "usual_end": max(ends, key=ends.__getitem__, default=None),
        "content": content.hexdigest(),
    }
    (folder / "index.json").write_text(json.dumps(record))


class _Selected:
    """The documents of one pair that belong to a split, end to end."""

    def __init__(self, record: dict[str, Any], split: Split) -> None:
        self.record = record
        self.split = split

    def __len__(self) -> int:
        return int(self.record["tokens"][self.split])

    def read(self, start: int, stop: int) -> tuple[NDArray[np.integer[Any]], NDArray[np.int64]]:
        tokens, sources, offsets = _mapped(self)
        first, last = int(offsets.searchsorted(start, "right")) - 1, int(offsets.searchsorted(stop))
        edges = offsets[first : last + 1]
        shifts = (sources[first:last] - edges[:-1]).tolist()
        runs = [
            tokens[max(low, start) + shift : min(high, stop) + shift]
            for shift, (low, high) in zip(shifts, pairwise(edges.tolist()), strict=True)
        ]
        return np.concatenate(runs), edges[int(edges[0] < start) : -1] - start


@lru_cache(maxsize=32)  # Each map holds a file descriptor.
def _mapped(stream: _Selected) -> list[NDArray[Any]]:
    record = stream.record
    size = 8 * record["documents"][stream.split]
    arrays = []
    for path, dtype, expected in (
        (Path(record["bin"]), record["dtype"], record["bytes"]),
        (Path(record["folder"], f"{stream.split}.sources"), "<i8", size),
        (Path(record["folder"], f"{stream.split}.offsets"), "<i8", size + 8),
    ):
        if not path.is_file() or path.stat().st_size != expected:
            raise Refused(
                f"{path} is missing, or has changed since it was prepared. Delete "
                f"{record['folder']} and run the command again."
            )
        count = expected // np.dtype(dtype).itemsize
        arrays.append(np.asarray(np.memmap(path, dtype, "r", shape=(count,))))
    return arrays
