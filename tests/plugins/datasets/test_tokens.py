import struct

import numpy as np
import pytest

from corpora import Listed, prepare, sentences
from treadle import Refused, Window
from treadle_plugins.datasets import Tokens, token_files

TEXTS = sentences(60)
IDS = np.array([token for text in TEXTS for token in (*text.encode(), 256)])


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + raw(ids, dtype)


def raw(ids, dtype="<u2"):
    return ids.astype(dtype).tobytes()


def save(path, content):
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        np.save(path, content)
    return str(path)


def samples(dataset, cache, split="train"):
    codec, prepared = prepare(dataset, cache)
    opened = dataset.open(prepared, codec, split, Window(33, 1), 0)
    found = map(opened.__getitem__, range(len(opened)))
    return [(each.tokens.tolist(), each.starts.tolist(), each.bytes) for each in found]


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return samples(Listed(texts=TEXTS, split=(1, 0)), tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("nanogpt.bin", raw(IDS), {}),
        ("wide.bin", raw(IDS, "<u4"), {"dtype": "uint32"}),
        ("gpt2.bin", llmc(IDS), {}),
        ("llama3.bin", llmc(IDS, 20240801, 7, "<u4"), {}),
        ("a.npy", IDS, {}),
        ("rows.npy", IDS.astype(">i4").reshape(1, -1), {}),
    ],
    ids=range(6),
)
def test_ids_give_the_samples_of_their_text(tmp_path, monkeypatch, twin, name, content, settings):
    monkeypatch.setattr(token_files, "_BLOCK_TOKENS", 300)
    dataset = Tokens(paths=[save(tmp_path / name, content)], split=(1, 0), **settings)
    assert samples(dataset, tmp_path / "cache") == twin


def test_a_file_for_validation_is_not_trained_on(tmp_path, twin):
    save(tmp_path / "train.bin", raw(IDS[::-1]))
    held = save(tmp_path / "val.bin", raw(IDS))
    whole = Tokens(paths=[str(tmp_path)])
    assert "val.bin is trained on" in prepare(whole, tmp_path / ".cache")[1].notes[-1]
    dataset = Tokens(paths=[str(tmp_path)], validation_paths=[held])
    assert samples(dataset, tmp_path / ".cache", "validation") == twin
    assert len(samples(dataset, tmp_path / ".cache")) == len(twin)


def test_ids_without_end_tokens_still_give_both_splits(tmp_path):
    ids = np.random.default_rng(0).integers(0, 256, 100_000)
    prepared = prepare(Tokens(paths=[save(tmp_path / "a.bin", raw(ids))]), tmp_path / "cache")[1]
    counts = prepared.details["pairs"][0]["tokens"]
    assert sum(counts.values()) == len(ids) and 0 < counts["validation"] < len(ids) / 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", raw(IDS + 1000), "holds ids from 0 to 1256"),
        ("a.npy", IDS - 100, "holds ids from -90"),
        ("a.bin", raw(IDS, "<u4"), "data.dtype=uint32"),
        ("a.bin", raw(IDS, "<i8"), "data.dtype=int64"),
        ("a.bin", raw(IDS)[:-1], "Copy it again"),
        ("a.bin", llmc(IDS)[:-2], "Copy it again"),
        ("a.bin", llmc(IDS, 20240522), "not of training tokens"),
        ("a.bin", b"plain words " * 10, "data=text"),
        ("a.npy", IDS.astype("f4"), "float32"),
        ("a.npy", np.array([[1], [2, 3]], object), "numpy.concatenate"),
        ("a.npy", np.asfortranarray(IDS[:12].reshape(3, 4)), "Fortran"),
        ("a.npy", b"\x93NUMPY\1\0\x76", "cut short"),
    ],
    ids=range(12),
)
def test_a_wrong_file_is_refused_by_its_cause(tmp_path, name, content, message):
    with pytest.raises(Refused, match=f"{name}.*{message}"):
        prepare(Tokens(paths=[save(tmp_path / name, content)]), tmp_path / "cache")
