import gzip
import multiprocessing
import os
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from corpora import Listed, prepare, sentences, stored, stored_texts, write_jsonl
from treadle import Failed, Refused, Workspace
from treadle.data import SPLITS, DocumentDataset
from treadle_plugins.datasets import Text
from treadle_plugins.tokenizers import BPE, Bytes
from treadle_tools.preparing import pieces

FORK = multiprocessing.get_context("fork")
TEXTS = sentences(600)


@pytest.fixture(params=["ranges", "stream"])
def corpus(request, tmp_path, monkeypatch):
    """One file that makes several pieces."""
    monkeypatch.setattr("treadle_plugins.datasets.corpus.SMALLEST_PART", 4096)
    monkeypatch.setattr(pieces, "BATCH_BYTES", 500)
    monkeypatch.setattr(pieces, "FIRST_PIECE_BYTES", 1000)
    path = Path(write_jsonl(tmp_path / "corpus.jsonl", TEXTS))
    if request.param == "stream":
        path.write_bytes(gzip.compress(path.read_bytes()))
    return Text(paths=(str(path),), split=(80, 10, 10))


@pytest.fixture
def expected(tmp_path):
    """The result for the same documents from another kind of source."""
    return outcome(prepare(Listed(texts=TEXTS, split=(80, 10, 10)), tmp_path / "reference")[1])


def outcome(prepared):
    return prepared.fingerprint, [stored(prepared, split) for split in SPLITS]


def finished(cache):
    return {path: path.stat().st_ino for path in cache.glob("tokens/*/0*/piece.json")}


def logging_writes(monkeypatch, log, hook=lambda count: None):
    write = pieces.Encoder._write

    def logged(self, *arguments):
        write(self, *arguments)
        with log.open("a") as file:
            file.write(f"{os.getpid()}\n")
        hook(len(log.read_text().split()))

    monkeypatch.setattr(pieces.Encoder, "_write", logged)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("workers", [1, 4])
def test_workers_change_nothing(tmp_path, corpus, expected, workers):
    assert outcome(prepare(corpus, tmp_path / "cache", workers=workers)[1]) == expected
    assert len(finished(tmp_path / "cache")) > 4


def test_shards_divide_the_work_and_change_nothing(tmp_path, corpus, expected):
    cache, counts = tmp_path / "cache", [0]
    for shard in (2, 0, 1):
        prepare(corpus, cache, shard=(shard, 3))
        counts.append(len(finished(cache)))
    assert counts == sorted(set(counts))
    before = finished(cache)
    assert outcome(prepare(corpus, cache)[1]) == expected
    assert finished(cache) == before


def test_a_kill_loses_no_finished_piece_and_leaves_no_worker(
    tmp_path, monkeypatch, corpus, expected
):
    cache, log = tmp_path / "cache", tmp_path / "log"
    with monkeypatch.context() as patch:
        logging_writes(patch, log, lambda count: count == 3 and time.sleep(600))
        process = FORK.Process(target=prepare, args=(corpus, cache))
        process.start()
    wait_until(lambda: log.exists() and len(log.read_text().split()) == 3)
    worker = psutil.Process(int(log.read_text().split()[0]))
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert len(finished(cache)) == 2
    logging_writes(monkeypatch, tmp_path / "second")
    assert outcome(prepare(corpus, cache, workers=2)[1]) == expected
    assert len((tmp_path / "second").read_text().split()) == len(finished(cache)) - 2
    assert not list(cache.glob("tokens/*/.share*"))


def test_two_at_once_make_each_piece_once(tmp_path, monkeypatch, corpus, expected):
    cache, log = tmp_path / "cache", tmp_path / "log"
    logging_writes(monkeypatch, log, lambda count: time.sleep(0.03))
    other = FORK.Process(target=prepare, args=(corpus, cache), kwargs={"workers": 2})
    other.start()
    assert outcome(prepare(corpus, cache, workers=2)[1]) == expected
    other.join()
    assert other.exitcode == 0
    assert len(log.read_text().split()) == len(finished(cache))


def test_a_worker_that_dies_is_reported(tmp_path, monkeypatch):
    logging_writes(monkeypatch, tmp_path / "log", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(Failed, match="died"):
        prepare(Listed(texts=TEXTS), tmp_path / "cache")


@dataclass(kw_only=True)
class Table(DocumentDataset):
    path: str

    def documents(self):
        with closing(sqlite3.connect(self.path)) as database:
            yield from (body for (body,) in database.execute("select body from notes"))


def test_a_plugin_that_only_yields_documents_is_never_stale(tmp_path):
    dataset = Table(path=str(tmp_path / "notes.db"), split=(1, 0))
    with closing(sqlite3.connect(dataset.path, isolation_level=None)) as database:
        database.execute("create table notes (body)")
        database.execute("insert into notes values ('one'), (null), ('')")
        _, first = prepare(dataset, tmp_path)
        database.execute("update notes set body = 'two' where body = 'one'")
        _, second = prepare(dataset, tmp_path)
    assert (stored_texts(first), stored_texts(second)) == (["one"], ["two"])
    assert first.fingerprint != second.fingerprint
    assert first.notes == ("Skipped empty or null documents: 2.",)


def test_a_version_spares_the_read(tmp_path, monkeypatch):
    monkeypatch.setattr(Listed, "version", lambda self: "1")
    _, first = prepare(Listed(texts=TEXTS), tmp_path)
    assert prepare(Listed(texts=TEXTS[1:]), tmp_path)[1].fingerprint != first.fingerprint
    monkeypatch.setattr(Listed, "documents", lambda self: pytest.fail("read again"))
    assert prepare(Listed(texts=TEXTS), tmp_path)[1] == first


@pytest.mark.parametrize(
    ("texts", "message"),
    [([b"raw"], "type bytes"), (["a", "\ud800"], "document 2 .* surrogate"), ([""], "no text")],
)
def test_what_is_not_text_is_refused(tmp_path, texts, message):
    with pytest.raises(Refused, match=message):
        prepare(Listed(texts=texts), tmp_path)


def test_the_fingerprint_covers_order_split_and_tokenizer(tmp_path):
    cases = [
        (TEXTS, (1, 0), Bytes()),
        ([TEXTS[1], TEXTS[0], *TEXTS[2:]], (1, 0), Bytes()),
        (TEXTS, (9, 1), Bytes()),
        (TEXTS, (1, 0), Bytes(eos="<|sep|>")),
    ]
    found = {prepare(Listed(texts=t, split=s), tmp_path, k)[1].fingerprint for t, s, k in cases}
    assert len(found) == len(cases)


def test_a_tokenizer_is_fitted_once_and_alike_after_a_move(tmp_path, monkeypatch):
    dataset = Text(paths=(write_jsonl(tmp_path / "a.jsonl", TEXTS),))
    _, first = prepare(dataset, tmp_path / "cache", BPE(vocab_size=300))
    assert "tokens per byte" in first.notes[0]
    with monkeypatch.context() as patch:
        patch.setattr(BPE, "build", lambda *_: pytest.fail("fitted again"))
        assert prepare(dataset, tmp_path / "cache", BPE(vocab_size=300))[1] == first
    shutil.rmtree(tmp_path / "cache")
    moved = Text(paths=(str((tmp_path / "a.jsonl").rename(tmp_path / "b.jsonl")),))
    assert prepare(moved, tmp_path / "new", BPE(vocab_size=300))[1].fingerprint == first.fingerprint


def test_the_fit_sample_is_bounded_and_from_all_over_the_training_split(tmp_path, corpus):
    train = stored_texts(prepare(corpus, tmp_path / "cache")[1])
    sample = list(corpus.fit_sample(Workspace(cache=tmp_path / "cache"), 4000).documents())
    assert set(sample) <= set(train)
    assert 4000 <= len("".join(sample).encode()) < 4200
    assert {TEXTS.index(each) // 150 for each in sample} == {0, 1, 2, 3}


def test_a_cache_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refused, match=r"run\.cache"):
        prepare(Listed(texts=TEXTS), tmp_path / "file" / "cache")
