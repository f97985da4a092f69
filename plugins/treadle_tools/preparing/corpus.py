"""Prepares a `DocumentDataset`: from its parts to token stores in the cache."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import xxhash

from treadle.contracts.dataset import (
    FitSample,
    Prepared,
    StoreInfo,
    Workspace,
)
from treadle.contracts.tokenizer import Codec
from treadle.data.cache import digest
from treadle.data.documents import DocumentDataset
from treadle.data.parts import Part, RecordEncoder, Skipped, contents
from treadle.data.progress import Progress
from treadle.data.splits import SPLITS, Splitter
from treadle.data.store import FORMAT, Store
from treadle.errors import Refused
from treadle_tools.preparing.filtering.report import with_report
from treadle_tools.preparing.filtering.together import (
    filter_together,
    filtered_parts,
    settings_without_filters,
)
from treadle_tools.preparing.fit_sample import draw
from treadle_tools.preparing.pieces import Checksum, Encoder, Task
from treadle_tools.preparing.splitting import choose_splitter
from treadle_tools.preparing.workers import affordable, run_tasks

__all__ = ["content_hash", "filter_together", "fit_sample", "prepare", "settings_without_filters"]


def fit_sample(dataset: DocumentDataset, workspace: Workspace, max_bytes: int) -> FitSample:
    parts, _ = filtered_parts(dataset, workspace)
    return draw(parts, choose_splitter(dataset.split, parts, workspace.cache), max_bytes)


def prepare(
    dataset: DocumentDataset, codec: Codec, workspace: Workspace, records: RecordEncoder | None
) -> Prepared:
    parts, report = filtered_parts(dataset, workspace)
    splitter = choose_splitter(dataset.split, parts, workspace.cache)
    tokenizer = codec.fingerprint()
    workers = affordable(workspace.workers)
    encoding = digest(FORMAT, tokenizer, _framing(codec))
    if records:
        encoding = digest(encoding, records.key)
    tasks = _tasks(parts, splitter, encoding, workspace)
    todo = [task for task in tasks if not task.is_done()]
    streams = [task for task in todo if task.part.size is None]
    for group in (streams, [task for task in todo if task.part.size is not None]):
        if group:  # Cores that get no part of their own serve as threads for the others.
            threads = -(-workers // len(group))
            encoder = Encoder(
                codec=codec,
                fingerprint=tokenizer,
                splitter=splitter,
                threads=threads,
                cache=workspace.cache,
                records=records,
            )
            run_tasks(encoder, group, min(workers, len(group)), "tokenizing")
    prepared = _gathered(tasks, codec, tokenizer)
    notes = (note for part in parts for note in part.notes)
    prepared = replace(prepared, notes=(*notes, *prepared.notes))
    if workspace.shard is None and not prepared.stores:
        raise Refused(" ".join(["data: the corpus holds no text.", *prepared.notes]))
    trains = dataset.split is None or dataset.split[0] > 0
    if workspace.shard is None and trains and prepared.stores[0].split != "train":
        raise Refused(
            "data.split: no document is left to train on. Add documents, or use data.split=100,0."
        )
    return with_report(prepared, report) if report else prepared


def _framing(codec: Codec) -> list[int | None]:
    return [codec.special.start, codec.special.end]


def content_hash(part: Part) -> str:
    state = xxhash.xxh3_128()
    for content in contents(part):
        if isinstance(content, Skipped):
            state.update(f"skipped {content.reason}\n".encode())
        else:
            raw = repr(content.record).encode() if content.record else content.raw
            state.update(b"%d\n" % len(raw))
            state.update(raw)
    return state.hexdigest()


def _tasks(
    parts: list[Part], splitter: Splitter, encoding: str, workspace: Workspace
) -> list[Task]:
    """This shard's share: whole parts, or pieces of each stream if parts are too few."""
    shard, shards = workspace.shard or (0, 1)

    def task_for(index: int, part: Part) -> Task | None:
        share = (0, 1)
        if part.size is None and len(parts) < shards:
            share = ((shard - index) % shards, shards)
        elif index % shards != shard:
            return None
        key = digest(encoding, part.key(), part.split or splitter.key())
        return Task(part=part, folder=Path(workspace.cache, "tokens", key).absolute(), share=share)

    pool = ThreadPoolExecutor(workspace.workers)  # A key may take a read of the whole part.
    tasks, done = [], 0
    try:
        with Progress("Checking the sources", None) as progress:
            for task in filter(None, pool.map(task_for, range(len(parts)), parts)):
                tasks.append(task)
                progress.update(done := done + (task.part.size or 0))
        return tasks
    finally:
        pool.shutdown(cancel_futures=True)


def _gathered(tasks: Sequence[Task], codec: Codec, tokenizer: str) -> Prepared:
    stores: list[StoreInfo] = []
    checksums = {split: Checksum() for split in SPLITS}
    totals: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    for task in tasks:
        for folder, record in task.records():
            skipped.update(record["skipped"])
            for split, checksum in record["checksums"].items():
                checksums[split].extend(*checksum)
            for split, (documents, tokens) in record["stores"].items():
                stores.append(StoreInfo(str(folder / split), split, documents, tokens))
                Store(stores[-1], tokenizer).verify()
                totals[split] += tokens
    content = [(checksums[split].value, checksums[split].count, totals[split]) for split in SPLITS]
    return Prepared(
        fingerprint=digest(tokenizer, _framing(codec), content),
        stores=tuple(sorted(stores, key=lambda store: SPLITS.index(store.split))),
        details={"tokenizer": tokenizer},
        notes=tuple(f"Skipped {reason}: {count:,}." for reason, count in sorted(skipped.items())),
    )
