"""Measures what extending SmolLM2's tokenizer gains on a domain, and what it costs elsewhere.

python tests/benchmarks/extended_tokenizer.py DOMAIN.jsonl GENERAL.jsonl
"""

import json
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import zarr

from treadle import Workspace
from treadle.data import prepare_data
from treadle_plugins.datasets import Text
from treadle_plugins.tokenizers import HF, Extended

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def documents(prepared, splits):
    for store in prepared.stores:
        if store.split in splits:
            group = zarr.open_group(store.path, mode="r")
            tokens = group["tokens"][:]
            yield from (tokens[start : stop - 1] for start, stop in pairwise(group["offsets"][:]))


def lengths(prepared, *splits):
    return np.array([len(ids) for ids in documents(prepared, splits)])


def main(domain, general, workspace):
    data = Text(paths=(domain,), split=(90, 5, 5))
    base, before = prepare_data(data, HF(path=BASE), workspace)
    extended, after = prepare_data(data, Extended(base=BASE, new_tokens=2048), workspace)
    print(*after.notes)
    old, new = (lengths(each, "validation", "test").sum() for each in (before, after))
    print(f"Held-out domain text: {old:,} tokens before, {new:,} after ({1 - new / old:.2%} fewer)")
    old, new = (lengths(each, "train", "validation", "test") for each in (before, after))
    print(f"Domain documents that got longer: {(new > old).sum()} of {len(old):,}")

    with Path(general).open("rb") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    sizes = []
    for name, codec in (("base", base), ("extended", extended)):
        prepared = Text(paths=(general,), split=(1, 0)).prepare(codec, workspace)
        pairs = zip(documents(prepared, ["train"]), texts, strict=True)
        changed = sum(codec.decode(ids.tolist()) != text for ids, text in pairs)
        sizes.append(lengths(prepared, "train"))
        print(f"General, {name}: {sizes[-1].sum():,} tokens; {changed} documents don't round-trip")
    print(f"General documents that got longer: {(sizes[1] > sizes[0]).sum()} of {len(texts):,}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        paths = (str(Path(argument).absolute()) for argument in sys.argv[1:])
        main(*paths, Workspace(cache=Path(cache), workers=2))
