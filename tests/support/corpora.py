"""Small corpora, and a view of token stores through zarr rather than through our own reader."""

import json
import random
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from treadle import Workspace
from treadle.data import DocumentDataset, prepare_data
from treadle_plugins.tokenizers import Bytes

WORDS = ["the", "of", "gate", "wire", "clock", "naïve", "日本", "x1", "42", "reset;", "\n", "a,b"]


def sentences(count, seed=0, words=12):
    chance = random.Random(seed)
    return [
        f"{seed}.{number} " + " ".join(chance.choices(WORDS, k=chance.randint(1, words)))
        for number in range(count)
    ]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


@dataclass(kw_only=True)
class Listed(DocumentDataset):
    texts: list

    def documents(self):
        return iter(self.texts)


def prepare(dataset, cache, tokenizer=None, **workspace):
    return prepare_data(dataset, tokenizer or Bytes(), Workspace(cache=Path(cache), **workspace))


def stored(prepared, split="train"):
    """The ids of each document of a split."""
    import zarr

    documents = []
    for store in prepared.stores:
        if store.split == split:
            group = zarr.open_group(store.path, mode="r")
            tokens, offsets = group["tokens"][:].tolist(), group["offsets"][:].tolist()
            assert (len(tokens), len(offsets) - 1) == (store.tokens, store.documents)
            documents += [tokens[start:stop] for start, stop in pairwise(offsets)]
    return documents


def stored_texts(prepared, split="train"):
    """The documents of a split that the `bytes` tokenizer encoded."""
    return [bytes(ids[:-1]).decode() for ids in stored(prepared, split)]


def virtual_store(folder, codec, tokens):
    """A store of any size whose chunks are links to one file, with 1,024 tokens a document."""
    import numpy as np

    from treadle import StoreInfo

    chunk, documents = 2**24, tokens // 1024
    folder.mkdir(parents=True)
    np.arange(chunk).astype("u1").astype("<u2").tofile(folder / "chunk")
    for name, length, items, dtype in (
        ("tokens", tokens, chunk, "uint16"),
        ("offsets", documents + 1, documents + 1, "int64"),
    ):
        (folder / name / "c").mkdir(parents=True)
        grid = {"configuration": {"chunk_shape": [items]}}
        metadata = {"shape": [length], "data_type": dtype, "chunk_grid": grid}
        (folder / name / "zarr.json").write_text(json.dumps(metadata))
    for number in range(tokens // chunk):
        (folder / "tokens" / "c" / str(number)).hardlink_to(folder / "chunk")
    np.arange(0, tokens + 1, 1024).tofile(folder / "offsets" / "c" / "0")
    attributes = {"treadle": {"format": 1, "tokenizer": codec.fingerprint()}}
    (folder / "zarr.json").write_text(json.dumps({"attributes": attributes}))
    return StoreInfo(str(folder), "train", documents, tokens)
