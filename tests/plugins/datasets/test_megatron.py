import os
import random
import struct
from itertools import accumulate

import numpy as np
import pytest

from corpora import prepare
from treadle import Refused, Window
from treadle.data import SPLITS
from treadle_plugins.datasets import Megatron, megatron_index
from treadle_plugins.tokenizers import BPE

CHANCE = random.Random(0)
DOCUMENTS = [
    [number // 200, *CHANCE.choices(range(256), k=CHANCE.randint(3, 20)), 256]
    for number in range(400)
]


def write_pair(prefix, documents, code=8, dtype="<u2"):
    """Each document as two sequences, as with `--split-sentences`."""
    lengths = [length for ids in documents for length in (len(ids[:2]), len(ids[2:]))]
    pointers = np.array([0, *accumulate(lengths[:-1])], "<i8") * np.dtype(dtype).itemsize
    np.array([token for ids in documents for token in ids], dtype).tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as index:  # noqa: PTH123
        index.write(
            b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(documents) + 1)
        )
        index.write(np.array(lengths, "<i4").tobytes() + pointers.tobytes())
        index.write(np.arange(0, len(lengths) + 1, 2, dtype="<i8").tobytes())
    return str(prefix)


def splits(dataset, cache):
    codec, prepared = prepare(dataset, cache)
    found = []
    for split in SPLITS:
        samples = dataset.open(prepared, codec, split, Window(10**6), 0)
        cut = np.split(samples[0].tokens, samples[0].starts[1:]) if len(samples) else []
        found.append([ids.tolist() for ids in cut])
    return found


def test_a_sorted_corpus_splits_evenly_however_it_is_stored(tmp_path, monkeypatch):
    one = Megatron(paths=[write_pair(tmp_path / "v1.0_text", DOCUMENTS)], split=(60, 20, 20))
    parts = splits(one, tmp_path / "cache")
    assert sorted(ids for part in parts for ids in part) == sorted(DOCUMENTS)
    assert all(0.35 < np.mean([ids[0] for ids in part]) < 0.65 for part in parts)
    monkeypatch.setattr(megatron_index, "_BLOCK_DOCUMENTS", 7)
    monkeypatch.setattr(megatron_index, "_BLOCK_TOKENS", 10)
    (tmp_path / "two").mkdir()
    write_pair(tmp_path / "two" / "a", [*DOCUMENTS[:150], []], 4, "<i4")
    write_pair(tmp_path / "two" / "b", DOCUMENTS[150:], 5, "<i8")
    for path in ("two", "two/*.idx"):
        two = Megatron(paths=[str(tmp_path / path)], split=(60, 20, 20))
        assert splits(two, tmp_path / "cache") == parts


def test_windows_cover_the_split_and_mark_documents(tmp_path):
    dataset = Megatron(paths=[write_pair(tmp_path / "a", DOCUMENTS) + ".bin"])
    train, validation, _ = splits(dataset, tmp_path)
    assert len(validation) == 20
    flat = [token for ids in train for token in ids]
    codec, prepared = prepare(dataset, tmp_path)
    assert len(prepared.notes) == 1
    samples = dataset.open(prepared, codec, "train", Window(17, 1), 0)
    drawn = [samples[index] for index in range(len(samples))]
    expected = [flat[at : at + 17] for at in range(0, len(flat) - 1, 16)]
    assert sorted(each.tokens.tolist() for each in drawn) == sorted(expected)
    for each in drawn:
        after_ends = np.flatnonzero(each.tokens[:-1] == 256) + 1
        assert each.starts[each.starts > 0].tolist() == after_ends.tolist()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda prefix: os.truncate(f"{prefix}.bin", 100), "shorter than"),
        (lambda prefix: os.truncate(f"{prefix}.idx", 100), "cut short"),
        (lambda prefix: os.truncate(f"{prefix}.idx", 0), "not a Megatron index"),
        (lambda prefix: prefix.with_suffix(".idx").unlink(), r"a\.idx is missing"),
        (lambda prefix: write_pair(prefix, [[1, 2, 5000]]), "ids from 0 to 5000"),
    ],
)
def test_bad_pairs_are_refused(tmp_path, damage, message):
    dataset = Megatron(paths=[write_pair(tmp_path / "a", DOCUMENTS)])
    prepare(dataset, tmp_path)
    damage(tmp_path / "a")
    with pytest.raises(Refused, match=message):
        prepare(dataset, tmp_path)


def test_a_tokenizer_that_fits_is_refused_and_one_that_seems_wrong_is_noted(tmp_path):
    dataset = Megatron(paths=[write_pair(tmp_path / "a", [[1, 2, 3]])])
    with pytest.raises(Refused, match="already tokenized"):
        prepare(dataset, tmp_path, BPE())
    assert "another tokenizer" in prepare(dataset, tmp_path)[1].notes[1]


def test_an_index_that_leaves_tokens_out_is_refused_or_counted(tmp_path):
    prefix = write_pair(tmp_path / "a", DOCUMENTS)
    with (tmp_path / "a.bin").open("ab") as tokens:
        tokens.write(bytes(14))
    dataset = Megatron(paths=[prefix])
    assert prepare(dataset, tmp_path / "cache")[1].notes[-1].endswith("doesn't list: 7.")
    with (tmp_path / "a.idx").open("r+b") as index:
        index.seek(26)
        index.write(struct.pack("<Q", 21))
    with pytest.raises(
        Refused, match=r"a\.idx: its documents cover sequences 0 to 40, but it has 800"
    ):
        prepare(dataset, tmp_path / "cache")
    earlier = prepare(dataset, tmp_path / "cache", earlier=True)[1]
    assert sum(earlier.details["pairs"][0]["documents"].values()) == 20
