"""Shows that each form of a corpus gives the tokens of its JSON Lines twin, in flat memory.

    python tests/benchmarks/forms.py [MEGABYTES]

It prepares that many megabytes (15 by default) and ten times as many, with the `bytes` tokenizer
and one worker. Memory is the peak resident size of the largest process.
"""

import json
import multiprocessing
import os
import random
import resource
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import xxhash

from treadle import Window, Workspace
from treadle.data import prepare_data
from treadle_plugins.datasets import Text, Tokens
from treadle_plugins.tokenizers import Bytes

TEXT = ("a.jsonl", "a.zip", "a.tar.gz", "saved", "nested.parquet")
IDS = ("a.bin", "a.npy")


def write(folder, megabytes):
    os.environ["USE_TORCH"] = "0"
    import datasets

    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 9))) for _ in range(5000)]
    bodies = [" ".join(chance.choices(words, k=300)) for _ in range(500)]
    texts = [f"{number} {bodies[number % 500]}" for number in range(megabytes * 500)]
    twin = folder / "a.jsonl"
    twin.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write(twin, twin.name)
    with tarfile.open(folder / "a.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(twin, twin.name)
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(folder / "saved")
    nested = pyarrow.table({"pages": [[{"text": text}] for text in texts]})
    pyarrow.parquet.write_table(nested, folder / "nested.parquet")
    ids = np.frombuffer("\0".join([*texts, ""]).encode(), np.uint8).astype("<u2")
    ids[ids == 0] = 256
    ids.tofile(folder / "a.bin")
    np.save(folder / "a.npy", ids)


def measure(folder, name):
    settings = {"paths": [str(folder / name)], "split": (1, 0)}
    if name == "nested.parquet":
        settings["field"] = "pages.text"
    dataset = (Tokens if name in IDS else Text)(**settings)
    codec, prepared = prepare_data(dataset, Bytes(), Workspace(cache=folder / "cache"))
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    seconds, peak = sum(os.times()[:4]), max(usage.ru_maxrss for usage in usages) / 1000
    samples, state = dataset.open(prepared, codec, "train", Window(2**20), 0), xxhash.xxh3_64()
    for index in range(len(samples)):
        state.update(samples[index].tokens.tobytes() + samples[index].starts.tobytes())
    (folder / f"{name}.hash").write_text(state.hexdigest())
    assert state.hexdigest() == (folder / "a.jsonl.hash").read_text(), f"{name} differs"
    print(f"  {name:<16} {seconds:6.1f} CPU-s {peak:5.0f} MB", flush=True)
    shutil.rmtree(folder / "cache")


def apart(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(1)


if __name__ == "__main__":
    smallest = int(sys.argv[1]) if sys.argv[1:] else 15
    for size in (smallest, 10 * smallest):
        print(f"{size} MB", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            apart(write, Path(scratch), size)
            for form in (*TEXT, *IDS):
                apart(measure, Path(scratch), form)
    print("Every form gave the samples of its twin.")
