"""Times `treadle prepare` against `datasets.map`, and measures how it scales.

    python tests/benchmarks/prepare.py CORPUS.jsonl [speed] [baseline] [scale]

Every figure is for a whole process with an empty cache. Memory is the peak of the proportional set
sizes of the process and its children, summed. The tokenizer is GPT-2's, downloaded beforehand.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import psutil

RECIPE = """
from treadle import Recipe, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.models import Llama
from treadle_plugins.tokenizers import HF

recipe = Recipe(
    data=conf(Text)(paths=[{corpus!r}], split=(100, 0)),
    tokenizer=conf(HF)(path={tokenizer!r}),
    model=conf(Llama)(),
    train=Train(steps=100),
)
"""

# The two passes of transformers' run_clm.py: tokenize, then join and cut into blocks.
BASELINE = """
import os, sys
from itertools import chain
import datasets, tokenizers

corpus, folder, cache = sys.argv[1:]
tokenizer = tokenizers.Tokenizer.from_file(folder + "/tokenizer.json")

def tokenize(rows):
    return {"input_ids": [found.ids + [50256] for found in tokenizer.encode_batch(rows["text"])]}

def group(rows):
    ids = list(chain.from_iterable(rows["input_ids"]))
    return {"input_ids": [ids[i : i + 1024] for i in range(0, len(ids) - 1023, 1024)]}

cores = len(os.sched_getaffinity(0))
data = datasets.load_dataset("json", data_files=corpus, split="train", cache_dir=cache)
data = data.map(tokenize, batched=True, num_proc=cores, remove_columns=data.column_names)
data.map(group, batched=True, num_proc=cores)
"""


def measure(label, command, **env):
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        began, busy = time.perf_counter(), sum(os.times()[2:4])
        process = psutil.Popen(command, stdout=out, stderr=err, env=os.environ | env)
        peak = 0
        while True:
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                status = process.wait(0.25)
                break
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
        seconds, busy = time.perf_counter() - began, sum(os.times()[2:4]) - busy
        out.seek(0), err.seek(0)
        if status:
            sys.exit(err.read().decode())
        print(f"{label:<30} {seconds:7.2f} s {busy:7.2f} CPU-s {peak / 1e6:6.0f} MB", flush=True)
        return out.read()


def prepare(label, corpus, tokenizer, scratch, *, keep=False, **env):
    if not keep:
        shutil.rmtree(scratch / "cache", ignore_errors=True)
    recipe = scratch / "recipe.py"
    recipe.write_text(RECIPE.format(corpus=str(corpus), tokenizer=tokenizer))
    treadle = Path(sys.executable).with_name("treadle")
    command = [treadle, "prepare", recipe, f"run.cache={scratch / 'cache'}", "--json"]
    return json.loads(measure(label, command, **env))["stores"]


def stored_ids(stores):
    import zarr

    return np.concatenate([zarr.open_group(each["path"], mode="r")["tokens"][:] for each in stores])


def reference_ids(corpus, tokenizer):
    import tokenizers

    reference = tokenizers.Tokenizer.from_file(f"{tokenizer}/tokenizer.json")
    reference.encode_special_tokens = True
    with corpus.open("rb") as lines:
        texts = (json.loads(line)["text"] for line in lines)
        while batch := list(islice(texts, 500)):
            for found in reference.encode_batch_fast(batch):
                yield np.array([*found.ids, 50256], np.uint16)


def speed(corpus, tokenizer, scratch):
    for _ in range(3):
        stores = prepare("treadle prepare", corpus, tokenizer, scratch)
    ids = stored_ids(stores)
    prepare("  again, unchanged", corpus, tokenizer, scratch, keep=True)
    prepare("  without fastokens", corpus, tokenizer, scratch, TREADLE_FASTOKENS="0")
    packed = scratch / "corpus.jsonl.gz"
    packed.write_bytes(gzip.compress(corpus.read_bytes(), 1))
    assert np.array_equal(
        ids, stored_ids(prepare("  as one gzip file", packed, tokenizer, scratch))
    )
    assert np.array_equal(ids, np.concatenate(list(reference_ids(corpus, tokenizer))))
    print(f"All {len(ids):,} ids are those of tokenizers.")


def baseline(corpus, tokenizer, scratch):
    command = [sys.executable, "-c", BASELINE, corpus, tokenizer, scratch / "datasets"]
    measure("datasets.map", command, HF_HUB_OFFLINE="1")


def scale(corpus, tokenizer, scratch):
    larger = scratch / "larger.jsonl"
    for times in (1, 3, 10):
        with larger.open("wb") as sink:
            for copy in range(times):  # Each copy differs, so that no piece can be reused.
                sink.write(corpus.read_bytes().replace(b'{"text": "', b'{"text": "%d ' % copy))
        prepare(f"{times} times the corpus", larger, tokenizer, scratch)
    with larger.open("w") as sink:
        for number in range(3_500_000):
            sink.write(f'{{"text": "Short document {number} says little, and then it ends."}}\n')
    prepare("3.5 million short documents", larger, tokenizer, scratch)


if __name__ == "__main__":
    from treadle_plugins.huggingface_files import fetch_snapshot

    gpt2 = str(fetch_snapshot("openai-community/gpt2", ["tokenizer*"], key="tokenizer"))
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[2:] or ["speed", "baseline", "scale"]:
            part = {"speed": speed, "baseline": baseline, "scale": scale}[name]
            part(Path(sys.argv[1]).absolute(), gpt2, Path(folder))
