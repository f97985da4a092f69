import random
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest

from corpora import Listed, prepare, sentences, stored, virtual_store
from treadle import Prepared, Window
from treadle.data.shuffle import Shuffle
from treadle_plugins.tokenizers import Bytes
from treadle_tools.preparing import pieces, writing


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 255, 1000, 4097])
def test_a_shuffle_is_a_permutation(size):
    assert sorted(Shuffle(size, 1, 0)) == list(range(size))


def test_the_order_is_fixed_for_ever_and_differs_by_seed_and_epoch():
    assert list(Shuffle(10, 0, 0)) == [5, 3, 8, 6, 7, 9, 1, 2, 0, 4]
    assert len({tuple(Shuffle(50, seed, epoch)) for seed in range(4) for epoch in range(4)}) == 16


def test_the_first_samples_are_a_fair_subset():
    shuffle = Shuffle(10**9, 0, 0)
    tenths = Counter(shuffle[index] // 10**8 for index in range(5000))
    assert all(420 < tenths[tenth] < 580 for tenth in range(10))


@pytest.mark.parametrize("seed", range(6))
def test_an_epoch_holds_every_window_once(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(writing, "CHUNK_ITEMS", 13 if seed % 2 else 500)
    monkeypatch.setattr(pieces, "BATCH_BYTES", 100)
    monkeypatch.setattr(pieces, "FIRST_PIECE_BYTES", 100)
    chance = random.Random(seed)
    dataset = Listed(texts=sentences(chance.randint(20, 40), seed), split=(1, 0))
    codec, prepared = prepare(dataset, tmp_path, Bytes(bos=seed % 3 == 0))
    assert len(prepared.stores) > 2
    documents = stored(prepared)
    flat = [token for ids in documents for token in ids]
    starts = [0, *accumulate(map(len, documents[:-1]))]
    for length, overlap in [(chance.randint(2, 300), 1), (chance.randint(1, 50), 0), (10**4, 1)]:
        expected = []
        for at in range(0, len(flat) - overlap, length - overlap):
            ids = flat[at : at + length]
            inside = [start - at for start in starts if at <= start < at + length]
            expected.append((ids, inside, sum(token < 256 for token in ids[overlap:])))
        samples = dataset.open(prepared, codec, "train", Window(length, overlap), seed)
        assert len(samples) == len(expected)
        found = [samples[index] for index in range(2 * len(samples))]
        found = [(each.tokens.tolist(), each.starts.tolist(), each.bytes) for each in found]
        first, second = found[: len(samples)], found[len(samples) :]
        assert sorted(first) == sorted(second) == sorted(expected)
        assert first != second or len(samples) < 6


def test_an_empty_split_has_no_samples(tmp_path):
    dataset = Listed(texts=["a"], split=(1, 0))
    codec, prepared = prepare(dataset, tmp_path)
    samples = dataset.open(prepared, codec, "test", Window(8, 1), 0)
    assert len(samples) == 0
    with pytest.raises(IndexError):
        samples[0]


def test_a_trillion_tokens_open_without_touching_a_file(tmp_path):
    codec = Bytes().build(())
    info = virtual_store(tmp_path / "later", codec, 2**28)
    prepared = Prepared(
        fingerprint="", stores=(info,) * 4096, details={"tokenizer": codec.fingerprint()}
    )
    (tmp_path / "later").rename(tmp_path / "away")
    samples = Listed(texts=[]).open(prepared, codec, "train", Window(2049, 1), 0)
    (tmp_path / "away").rename(tmp_path / "later")
    assert len(samples) == 2**40 // 2048
    for index in [*range(300), 10**15]:
        assert np.array_equal(samples[index].tokens, np.arange(2049) % 256)
        assert samples[index].starts.tolist() == [0, 1024, 2048]
