import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import zarr

from corpora import Listed, prepare, sentences, stored
from treadle import Codec, Refused, SpecialIds, Tokenizer, Window
from treadle_plugins.tokenizers import Bytes


class Numbers(Codec):
    special = SpecialIds(end=0)

    def __init__(self, size):
        self.size = size

    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(map(str, ids))

    def fingerprint(self):
        return str(self.size)

    def save(self, folder):
        raise NotImplementedError


@dataclass
class NumberTokenizer(Tokenizer):
    size: int

    def build(self, documents):
        return Numbers(self.size)

    def load(self, folder):
        raise NotImplementedError


@pytest.mark.parametrize(("size", "dtype"), [(65_536, "uint16"), (65_537, "uint32")])
def test_the_type_is_as_narrow_as_the_vocabulary_allows(tmp_path, size, dtype):
    dataset = Listed(texts=[f"{size - 1} 0 0"], split=(1, 0))
    _, prepared = prepare(dataset, tmp_path, NumberTokenizer(size))
    assert zarr.open_group(prepared.stores[0].path, mode="r")["tokens"].dtype == dtype
    assert stored(prepared) == [[size - 1, 0, 0, 0]]


def test_an_id_that_would_wrap_is_refused(tmp_path):
    with pytest.raises(Refused, match="gave the id 70000"):
        prepare(Listed(texts=["70000"]), tmp_path, NumberTokenizer(100))


def zero(path, start, size=4096):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))


def relabel(path, **changes):
    group = json.loads(path.read_text())
    group["attributes"]["treadle"] |= changes
    path.write_text(json.dumps(group))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda store: (store / "tokens/c/0").unlink(), "tokens/c/0 is missing"),
        (lambda store: os.truncate(store / "tokens/c/0", 10), "has 10 bytes"),
        (lambda store: os.truncate(store / "offsets/c/0", 0), "has 0 bytes"),
        (lambda store: os.truncate(store / "tokens/zarr.json", 5), "zarr.json"),
        (lambda store: relabel(store / "zarr.json", tokenizer="other"), "another tokenizer"),
        (lambda store: relabel(store / "zarr.json", format=2), "Upgrade"),
        (lambda store: (store / "tokens/checksums").unlink(), "checksums is missing"),
        (lambda store: zero(store / "tokens/c/0", 0, 2), "tokens/c/0 fails its checksum"),
        (lambda store: (store / "tokens/zarr.json").write_text("{}"), "zarr.json"),
        (shutil.rmtree, "damaged"),
    ],
)
def test_a_damaged_store_is_refused_and_deleting_its_piece_mends_it(tmp_path, damage, message):
    dataset = Listed(texts=sentences(10), split=(1, 0))
    codec, prepared = prepare(dataset, tmp_path)
    store = Path(prepared.stores[0].path)
    damage(store)
    with pytest.raises(Refused, match=message):
        dataset.open(prepared, codec, "train", Window(8), 0)[0]
    with pytest.raises(Refused, match=message):
        prepare(dataset, tmp_path)
    shutil.rmtree(store.parent)
    assert prepare(dataset, tmp_path)[1] == prepared


def test_opening_with_another_tokenizer_is_refused(tmp_path):
    dataset = Listed(texts=sentences(10))
    _, prepared = prepare(dataset, tmp_path)
    with pytest.raises(Refused, match="another tokenizer"):
        dataset.open(prepared, Bytes(bos=True).build(()), "train", Window(8), 0)


@pytest.mark.parametrize("array", ["tokens", "offsets"])
def test_a_page_that_rots_is_never_read_as_tokens(tmp_path, array):
    dataset = Listed(texts=sentences(2000, words=2), split=(1, 0))
    codec, prepared = prepare(dataset, tmp_path)
    sound = dataset.open(prepared, codec, "train", Window(64), 0)
    expected = [
        (s.tokens.tolist(), s.starts.tolist()) for s in map(sound.__getitem__, range(len(sound)))
    ]
    chunk = Path(prepared.stores[0].path, array, "c", "0")
    before = chunk.stat()
    zero(chunk, 4096)
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))  # A failing disk tells nobody.
    samples, refused = dataset.open(prepared, codec, "train", Window(64), 0), 0
    for index, right in enumerate(expected):
        try:
            assert (samples[index].tokens.tolist(), samples[index].starts.tolist()) == right
        except Refused as error:
            assert f"Delete the folder {chunk.parents[3]}" in str(error)
            refused += 1
    assert 0 < refused < len(expected)


def test_zarr_validates_metadata_that_was_edited(tmp_path):
    dataset = Listed(texts=sentences(10), split=(1, 0))
    _, prepared = prepare(dataset, tmp_path)
    file = Path(prepared.stores[0].path, "tokens", "zarr.json")
    text = file.read_text()
    file.write_text(text)
    assert prepare(dataset, tmp_path)[1] == prepared
    file.write_text(text.replace("little", "big"))
    os.utime(file.with_name("checksums"), (0, 0))
    with pytest.raises(Refused, match="describes other chunks"):
        prepare(dataset, tmp_path)
