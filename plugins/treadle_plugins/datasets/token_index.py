"""Splits files of ready token ids by hash, and reads them where they lie."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from treadle import Codec, Prepared, Refused, Samples, Split, Window
from treadle.data import SPLITS, Joined, Packed, Progress, Splitter, digest, drafted, locked
from treadle_plugins.datasets.files import File, printable

_FORMAT = 1
_BLOCK_TOKENS = 2**22


class TokenFile(Protocol):
    """Ids of one type, from the end of a header to the end of the file."""

    @property
    def tokens(self) -> Path: ...

    @property
    def dtype(self) -> str: ...

    @property
    def header(self) -> int:
        """Its size in bytes."""

    def paths(self) -> list[Path]:
        """`tokens`, and any file that describes it."""

    def settings(self) -> list[Any]:
        """Whatever else decides its documents."""

    def documents(self) -> Iterator[tuple[int, NDArray[np.uint32]]]:
        """Each document's position and ids. None is empty."""


def read_ids(file: TokenFile, start: int, stop: int) -> NDArray[np.integer[Any]]:
    offset = file.header + start * np.dtype(file.dtype).itemsize
    return np.fromfile(file.tokens, file.dtype, stop - start, offset=offset)


def _hashed(file: TokenFile) -> Iterator[tuple[int, int, NDArray[np.uint32]]]:
    """Each document's position, hash and ids. The hash doesn't depend on the type of the file."""
    for start, ids in file.documents():
        yield start, xxhash.xxh3_64_intdigest(ids.data), ids


def default_splitter(files: Iterable[TokenFile]) -> Splitter:
    sizes: Counter[int] = Counter()
    documents = chain.from_iterable(map(_hashed, files))
    for _, hashed, ids in islice(documents, Splitter.FEW_DOCUMENTS):
        sizes[hashed] += len(ids)
    return Splitter.default(sizes if next(documents, None) is None else None)


def gathered(records: Sequence[dict[str, Any]], codec: Codec, notes: Iterable[str]) -> Prepared:
    """The data of indexed files, whose ids must all be the tokenizer's."""
    for record in records:
        if record["lowest"] < 0:
            raise Refused(
                f"data.paths: {printable(record['bin'])} holds ids from {record['lowest']} to "
                f"{record['highest']}, but no token's id is negative. If these are labels or "
                "padding, save the input ids alone."
            )
        if record["highest"] >= codec.size:
            raise Refused(
                f"tokenizer: {printable(record['bin'])} holds ids from {record['lowest']} to "
                f"{record['highest']}, but the tokenizer has {codec.size:,}. Name the one that "
                "made the file: tokenizer=hf tokenizer.path=FOLDER_OR_HUB_NAME"
            )
    return Prepared(
        fingerprint=digest(codec.fingerprint(), [(r["content"], r["tokens"]) for r in records]),
        details={"pairs": list(records), "tokenizer": codec.fingerprint()},
        notes=(*_notes(records, codec), *notes),
    )


def _notes(records: Sequence[dict[str, Any]], codec: Codec) -> Iterator[str]:
    totals = (f"{sum(record['tokens'][split] for record in records):,} {split}" for split in SPLITS)
    yield f"Tokens in the files: {', '.join(totals)}."
    for record in records:
        if codec.special.end is not None and record["usual_end"] not in (None, codec.special.end):
            yield (
                f"The documents of {printable(record['bin'])} don't end with the tokenizer's end "
                f"token ({codec.special.end}): they lack one, or another tokenizer made them."
            )


def opened(prepared: Prepared, codec: Codec, split: Split, window: Window, seed: int) -> Samples:
    if prepared.details["tokenizer"] != codec.fingerprint():
        raise Refused("tokenizer: the data was prepared for another tokenizer.")
    streams = [_Selected(record, split) for record in prepared.details["pairs"]]
    return Packed(Joined(streams), codec, window, seed)


def indexed(file: TokenFile, splitter: Splitter, cache: Path) -> dict[str, Any]:
    """The record of a file's index, which is made if the cache lacks it."""
    sources = [File.at(path) for path in file.paths()]
    key = digest(_FORMAT, [each.signature for each in sources], splitter.key(), *file.settings())
    folder = (cache / "megatron" / key).absolute()
    if not folder.is_dir():
        with locked(folder, f"indexing {printable(file.tokens.name)}"):
            if not folder.is_dir():
                with drafted(folder, key) as draft:
                    _write_index(file, splitter, draft)
                    for each in sources:
                        each.confirm_unchanged()
    record: dict[str, Any] = json.loads((folder / "index.json").read_bytes())
    return record | {"folder": str(folder), "bin": str(file.tokens), "bytes": sources[0].size}


def _write_index(file: TokenFile, splitter: Splitter, folder: Path) -> None:
    """For each split, where its documents lie in the file and where they come in the split."""
    tokens, documents = dict.fromkeys(SPLITS, 0), dict.fromkeys(SPLITS, 0)
    content = xxhash.xxh3_128()
    ends: Counter[int] = Counter()
    width = np.dtype(file.dtype).itemsize
    total = file.tokens.stat().st_size - file.header
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(f"Indexing {printable(file.tokens.name)}", total))
        sinks = {
            name: stack.enter_context((folder / name).open("wb"))
            for split in SPLITS
            for name in (f"{split}.sources", f"{split}.offsets")
        }
        lowest = highest = 0
        for start in range(0, total // width, _BLOCK_TOKENS):
            block = read_ids(file, start, min(start + _BLOCK_TOKENS, total // width))
            lowest, highest = min(lowest, int(block.min())), max(highest, int(block.max()))
        for start, hashed, ids in _hashed(file):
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
        "dtype": file.dtype,
        "header": file.header,
        "tokens": tokens,
        "documents": documents,
        "lowest": lowest,
        "highest": highest,
        "usual_end": max(ends, key=ends.__getitem__, default=None),
        "content": content.hexdigest(),
    }
    (folder / "index.json").write_text(json.dumps(record))


class _Selected:
    """The documents of one file that belong to a split, end to end."""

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
    for path, dtype, header, expected in (
        (Path(record["bin"]), record["dtype"], record.get("header", 0), record["bytes"]),
        (Path(record["folder"], f"{stream.split}.sources"), "<i8", 0, size),
        (Path(record["folder"], f"{stream.split}.offsets"), "<i8", 0, size + 8),
    ):
        if not path.is_file() or path.stat().st_size != expected:
            raise Refused(
                f"{printable(path)} is missing, or has changed since it was prepared. Delete "
                f"{record['folder']} and run the command again."
            )
        count = (expected - header) // np.dtype(dtype).itemsize
        arrays.append(np.asarray(np.memmap(path, dtype, "r", header, shape=(count,))))
    return arrays
