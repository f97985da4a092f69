"""Encodes one part of a corpus into pieces: folders that hold a store for each split."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from treadle.contracts.dataset import Split
from treadle.contracts.tokenizer import Codec
from treadle.data.cache import drafted, read_json
from treadle.data.parts import Arrays, Part, RecordEncoder, Skipped, contents
from treadle.data.splits import Splitter, place
from treadle.errors import Refused
from treadle.files import write_json
from treadle_tools.preparing.writing import StoreWriter, zarr_templates

BATCH_BYTES = 2**20
BATCH_DOCUMENTS = 8192
FIRST_PIECE_BYTES = 2**24
LARGEST_PIECE_BYTES = 2**29

_RADIX = 0x9E3779B97F4A7C15


@dataclass
class Checksum:
    """A hash of a sequence of documents that doesn't depend on where it was cut into pieces."""

    value: int = 0
    count: int = 0

    def extend(self, value: int, count: int) -> None:
        self.value = (self.value + value * pow(_RADIX, self.count, 2**64)) % 2**64
        self.count += count

    def add(self, hashes: list[int]) -> None:
        powers = np.cumprod(np.full(len(hashes), _RADIX, dtype=np.uint64))
        self.extend(int((np.array(hashes, dtype=np.uint64) * powers).sum()), len(hashes))


@dataclass
class _Batch:
    piece: int
    size: int = 0
    documents: dict[Split, list[Any]] = field(default_factory=dict)
    """Texts or records."""
    hashes: dict[Split, list[int]] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Encoded:
    """Documents end to end."""

    arrays: Arrays
    lengths: NDArray[np.int64]
    hashes: list[int]


@dataclass(frozen=True, kw_only=True)
class Task:
    """A part, and the folder that its pieces go into."""

    part: Part
    folder: Path
    share: tuple[int, int] = (0, 1)
    """(I, N): make only every Nth piece, from the Ith."""

    @property
    def name(self) -> str:
        return "share-{}-of-{}".format(*self.share)

    def piece(self, number: int) -> Path:
        return self.folder / f"{number:05}"

    def lacks(self, number: int) -> bool:
        return number % self.share[1] == self.share[0] and not self.piece(number).is_dir()

    def is_done(self) -> bool:
        record = read_json(self.folder / "part.json")
        return record is not None and not any(map(self.lacks, range(record["pieces"])))

    def records(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """The folder and the record of each finished piece of this share."""
        count = read_json(self.folder / "part.json")["pieces"]
        for folder in map(self.piece, range(self.share[0], count, self.share[1])):
            if (record := read_json(folder / "piece.json")) is None:
                raise Refused(
                    f"The prepared data in {folder} is damaged: piece.json is missing or "
                    "unreadable. Delete that folder and run the command again."
                )
            yield folder, record


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """Encodes tasks. It is made once and reaches the workers by fork."""

    codec: Codec
    fingerprint: str
    splitter: Splitter
    threads: int
    cache: Path
    records: RecordEncoder | None = None

    def run(self, task: Task, advance: Callable[[int], None]) -> None:
        """Make the pieces that `task` lacks. The caller holds its lock."""
        count = 0
        for number, batches in groupby(self._batches(task.part), lambda batch: batch.piece):
            count = number + 1
            if task.lacks(number):
                with drafted(task.piece(number), task.name) as draft:
                    self._write(draft, self._encoded(batches), advance)
            else:
                for batch in batches:
                    advance(batch.size)
        task.folder.mkdir(parents=True, exist_ok=True)
        write_json(task.folder / "part.json", {"pieces": count})

    def _batches(self, part: Part) -> Iterator[_Batch]:
        batch, rows, piece_bytes = _Batch(0), 0, 0
        for content in contents(part):
            rows += 1
            if isinstance(content, Skipped):
                batch.skipped[content.reason] += 1
            else:
                batch.size += len(content.raw)
                for split, text, hashed in place(content, self.splitter, part):
                    batch.documents.setdefault(split, []).append(content.record or text)
                    batch.hashes.setdefault(split, []).append(hashed)
            if batch.size >= BATCH_BYTES or rows >= BATCH_DOCUMENTS:
                yield batch
                piece, piece_bytes = batch.piece, piece_bytes + batch.size
                # Pieces grow: a short stream loses little to a kill, and a long one has few stores.
                limit = min(FIRST_PIECE_BYTES << piece // 2, LARGEST_PIECE_BYTES)
                if part.size is None and piece_bytes >= limit:
                    piece, piece_bytes = piece + 1, 0
                batch, rows = _Batch(piece), 0
        if rows:
            yield batch

    def _encoded(self, batches: Iterable[_Batch]) -> Iterator[tuple[_Batch, dict[Split, _Encoded]]]:
        def encode(batch: _Batch) -> tuple[_Batch, dict[Split, _Encoded]]:
            each = self._encode_records if self.records else self._encode_texts
            return batch, {split: each(batch, split) for split in batch.documents}

        if self.threads == 1:
            yield from map(encode, batches)
            return
        with ThreadPoolExecutor(self.threads) as pool:
            running: deque[Future[tuple[_Batch, dict[Split, _Encoded]]]] = deque()
            for batch in batches:
                running.append(pool.submit(encode, batch))
                if len(running) > self.threads:
                    yield running.popleft().result()
            for future in running:
                yield future.result()

    def _encode_texts(self, batch: _Batch, split: Split) -> _Encoded:
        ids, lengths = self.codec.encode_batch(batch.documents[split])
        if (start := self.codec.special.start) is not None:
            ids, lengths = np.insert(ids, np.cumsum(lengths) - lengths, start), lengths + 1
        if (end := self.codec.special.end) is not None:
            ids, lengths = np.insert(ids, np.cumsum(lengths), end), lengths + 1
        return _Encoded({"tokens": ids}, lengths[lengths > 0], batch.hashes[split])

    def _encode_records(self, batch: _Batch, split: Split) -> _Encoded:
        assert self.records is not None
        results = list(self.records(batch.documents[split]))
        batch.skipped.update(each.reason for each in results if isinstance(each, Skipped))
        kept = [each for each in results if not isinstance(each, Skipped)]
        names = kept[0] if kept else {}
        return _Encoded(
            {name: np.concatenate([each[name] for each in kept]) for name in names},
            np.array([len(each["tokens"]) for each in kept], np.int64),
            [xxh3_64_intdigest(b"".join(each[name].tobytes() for name in names)) for each in kept],
        )

    def _write(
        self,
        folder: Path,
        batches: Iterable[tuple[_Batch, dict[Split, _Encoded]]],
        advance: Callable[[int], None],
    ) -> None:
        writers: dict[Split, StoreWriter] = {}
        checksums: dict[Split, Checksum] = {}
        skipped: Counter[str] = Counter()
        for batch, encoded in batches:
            for split, documents in encoded.items():
                checksums.setdefault(split, Checksum()).add(documents.hashes)
                if len(documents.lengths):
                    if split not in writers:
                        writers[split] = StoreWriter(folder / split, self.codec)
                    extras = dict(documents.arrays)
                    writers[split].append(extras.pop("tokens"), documents.lengths, **extras)
            skipped += batch.skipped
            advance(batch.size)
        templates = zarr_templates(self.cache)
        record = {
            "stores": {
                split: writer.finish(self.fingerprint, templates)
                for split, writer in writers.items()
            },
            "checksums": {split: [each.value, each.count] for split, each in checksums.items()},
            "skipped": skipped,
        }
        write_json(folder / "piece.json", record)
