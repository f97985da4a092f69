"""Measures how fast one core reads shuffled samples, from a real store and a virtual huge one.

    python tests/benchmarks/loader.py CORPUS.jsonl

The virtual corpus is 4,096 stores of 2^28 tokens whose chunks are all links to one file. Both
are in the page cache, so this measures Treadle and not the disk.
"""

import sys
import tempfile
import time
from pathlib import Path

from treadle import Prepared, Window, Workspace
from treadle.data import prepare_data
from treadle_plugins.datasets import Text
from treadle_plugins.tokenizers import HF

sys.path.append(str(Path(__file__).parents[1] / "support"))
from corpora import virtual_store


def measure(label, dataset, prepared, codec, length):
    began = time.perf_counter()
    samples = dataset.open(prepared, codec, "train", Window(length + 1, 1), 0)
    samples[0]
    first = time.perf_counter() - began
    for index in range(20_000):
        samples[index]
    began, busy = time.perf_counter(), time.process_time()
    tokens = sum(len(samples[index].tokens) - 1 for index in range(20_000, 40_000))
    wall, busy = time.perf_counter() - began, time.process_time() - busy
    print(
        f"{label}, sequences of {length}: {len(samples) * length:.3g} tokens, first sample after "
        f"{first * 1000:.0f} ms, {tokens / wall / 1e6:.1f}M tokens/s "
        f"({tokens / busy / 1e6:.1f}M per CPU-second)"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        dataset = Text(paths=(str(Path(sys.argv[1]).absolute()),))
        workspace = Workspace(cache=Path(folder), workers=2)
        codec, prepared = prepare_data(dataset, HF(path="openai-community/gpt2"), workspace)
        for length in (1024, 2048):
            measure("real", dataset, prepared, codec, length)
        stores = (virtual_store(Path(folder, "virtual"), codec, 2**28),) * 4096
        huge = Prepared(fingerprint="", stores=stores, details=prepared.details)
        measure("virtual", dataset, huge, codec, 2048)
