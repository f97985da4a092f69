"""Measures the filters: `filters.py CORPUS.jsonl [PART...]`.

The parts are `planted`, `datatrove`, `scale`, `memory`, `each` and `learning`.
`datatrove` runs in the Python that DATATROVE_PYTHON names, which needs
`datatrove 'xxhash<4' orjson regex tokenizers spacy`. Times are of whole processes, with no cache.
"""

import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from prepare import RECIPE, measure

import treadle
from treadle import Recipe, Train, Workspace, conf
from treadle_plugins import filters
from treadle_plugins.datasets import Text
from treadle_plugins.huggingface_files import fetch_snapshot
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW
from treadle_plugins.tokenizers import BPE

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from planted import disguised, edited, jaccard, shingles

DUPLICATES = ["exact_duplicates", "near_duplicates"]
CANDIDATES = {"none": [], "all": ["unicode", "length", "repetition", *DUPLICATES]}

# Its four stages, with its defaults, on one file for each core.
DATATROVE = """
import os, sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash as m
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

os.chdir(sys.argv[1])
cores = len(os.sched_getaffinity(0))
writer = JsonlWriter("kept", compression=None)
for tasks, pipeline in [
    (cores, [JsonlReader("shards"), m.MinhashDedupSignature("signatures")]),
    (m.MinhashConfig().num_buckets, [m.MinhashDedupBuckets("signatures", "buckets")]),
    (1, [m.MinhashDedupCluster("buckets", "removed")]),
    (cores, [JsonlReader("shards"), m.MinhashDedupFilter("removed"), writer]),
]:
    LocalPipelineExecutor(pipeline, tasks, min(tasks, cores), start_method="fork").run()
"""


def read(corpus):
    with corpus.open("rb") as lines:
        return [json.loads(line)["text"] for line in lines]


def write(path, texts):
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    return path


def overrides(names):
    return [f"+data.filters.{name}={name}" for name in names]


def originals(texts):
    near = filters.NearDuplicates()
    sketches = np.frombuffer(b"".join(map(near.sketch, texts)), np.uint8)
    return near.originals(sketches.reshape(len(texts), -1), 0).tolist()


def nearest(sets):
    """Each set's highest similarity to any other. It is exact, and uses no hashing."""
    holders = defaultdict(list)
    for index, each in enumerate(sets):
        for shingle in each:
            holders[shingle].append(index)
    for index, each in enumerate(sets):
        shared = Counter(other for shingle in each for other in holders[shingle] if other != index)
        yield max((n / (len(each) + len(sets[i]) - n) for i, n in shared.items()), default=0)


def planted(corpus, scratch):
    chance, texts = random.Random(0), read(corpus)
    texts = chance.sample(texts, min(len(texts), 3500))
    sets = [shingles(text) for text in texts]
    similarities = list(nearest(sets))
    removed = [index != original for index, original in enumerate(originals(texts))]
    for low, high in ((0, 0.5), (0.5, 0.6), (0.6, 0.7), (0.7, 0.8), (0.8, 1.1)):
        lost = [gone for gone, s in zip(removed, similarities, strict=True) if low <= s < high]
        print(f"nearest other text {low} to {high}: {sum(lost)} of {len(lost):,} removed")

    distinct = [t for t, s in zip(texts, similarities, strict=True) if s < 0.5 and shingles(t)]
    copies = [edited(text, 0.8, chance) for text in distinct[:500]]
    found = originals(distinct + copies)[len(distinct) :]
    truth = [jaccard(shingles(a), shingles(b)) for a, b in zip(distinct, copies, strict=False)]
    hits = sum(index == original for index, original in enumerate(found))
    print(f"{hits} of {len(copies)} copies found, median similarity {statistics.median(truth):.3f}")

    items = []
    for text in distinct[:1000]:
        pieces = text.split()
        start = chance.randrange(len(pieces))
        if shingles(item := " ".join(pieces[start : start + chance.randint(5, 40)])):
            items.append(item)
    clean = filters.Decontaminate(paths=[str(write(scratch / "items.jsonl", items))])
    clean.load(Workspace(cache=scratch / "cache"))
    hosts = (f"Before it\n{disguised(item, chance)}\nand after it" for item in items)
    print(f"{sum(not clean.keep(host) for host in hosts)} of {len(items)} disguised items found")


def prepare(label, corpus, names, scratch):
    shutil.rmtree(scratch / "cache", ignore_errors=True)
    gpt2 = fetch_snapshot("openai-community/gpt2", ["tokenizer*"], key="tokenizer")
    (scratch / "recipe.py").write_text(RECIPE.format(corpus=str(corpus), tokenizer=str(gpt2)))
    command = [sys.executable, "-m", "treadle", "prepare", scratch / "recipe.py", "--json"]
    measure(label, [*command, f"run.cache={scratch / 'cache'}", *overrides(names)])
    for report in scratch.glob("cache/filters/verdicts/*/report-0.json"):
        for entry in json.loads(report.read_text()):
            print(f"  {entry['name']}: {entry['removed']:,} of {entry['documents']:,} removed")


def datatrove(corpus, scratch):
    with corpus.open("rb") as file:
        lines = file.readlines()
    (scratch / "shards").mkdir()
    cores = len(os.sched_getaffinity(0))
    for shard in range(cores):
        (scratch / f"shards/{shard}.jsonl").write_bytes(b"".join(lines[shard::cores]))
    prepare("treadle, and tokenizing", scratch / "shards", DUPLICATES, scratch)
    python = os.environ.get("DATATROVE_PYTHON", sys.executable)
    measure("datatrove", [python, "-c", DATATROVE, scratch])
    kept = sum(len(read(file)) for file in scratch.glob("kept/*"))
    print(f"  {len(lines) - kept:,} of {len(lines):,} removed")


def scale(corpus, scratch):
    """Each copy of the corpus has its letters rotated, so that it repeats no other."""
    texts, letters = [text.encode() for text in read(corpus)], b"abcdefghijklmnopqrstuvwxyz"
    tables = [bytes.maketrans(letters, letters[shift:] + letters[:shift]) for shift in range(10)]
    larger = scratch / "larger.jsonl"
    for times in (1, 10):
        write(larger, (text.translate(each).decode() for each in tables[:times] for text in texts))
        prepare(f"{times} times the corpus", larger, DUPLICATES, scratch)


def memory(corpus, scratch):
    """Short documents, of which every tenth repeats the one before it."""
    numbers = (n - (n % 10 == 9) for n in range(10**6))
    short = write(scratch / "short.jsonl", (f"Row {n} of {n} holds {n}." for n in numbers))
    prepare("a million short documents", short, DUPLICATES, scratch)


def each(corpus, scratch):
    texts = read(corpus)
    size = sum(len(text.encode()) for text in texts)
    for one in (filters.Length(), filters.Repetition(), filters.Unicode(), filters.Redact()):
        one.load(Workspace(cache=scratch))
        began = time.process_time()
        changed = sum(one.rewrite(text) != text for text in texts)
        removed = sum(not one.keep(text) for text in texts)
        speed = size / 1e6 / (time.process_time() - began)
        print(f"{one}: {removed} removed, {changed} changed of {len(texts):,}, {speed:.0f} MB/s")


def learning(corpus, scratch):
    """Validation is on texts that every filter leaves alone, and that have no near copy."""
    texts = read(corpus)
    similarities = nearest([shingles(text) for text in texts])
    judges = (filters.Length(), filters.Repetition(), filters.Unicode())
    clean = [
        text
        for text, similarity in zip(texts, similarities, strict=True)
        if similarity < 0.5 and all(j.keep(text) and j.rewrite(text) == text for j in judges)
    ]
    held = random.Random(0).sample(clean, 150)
    rest = write(scratch / "train.jsonl", (text for text in texts if text not in held))
    validation = write(scratch / "held.jsonl", held)
    recipe = Recipe(
        data=conf(Text)(paths=[str(rest)], validation_paths=[str(validation)]),
        tokenizer=conf(BPE)(vocab_size=1024),
        model=conf(Llama)(layers=2, width=64, heads=2),
        optimizer=conf(AdamW)(lr=8e-3),
        train=Train(
            tokens=1_500_000, seq_len=64, global_batch=32, eval_every=0, eval_tokens=10**6,
            compile=False,
        ),
    )  # fmt: skip
    for seed in range(3):
        for label, names in CANDIDATES.items():
            place = [f"run.dir={scratch}/{label}-{seed}", f"run.cache={scratch}/cache"]
            settings = [f"run.seed={seed}", "launcher.devices=1", *place, *overrides(names)]
            last = treadle.train(recipe, settings).metrics()[-1]
            print(f"{label}, seed {seed}: {last['val/bits_per_byte']:.4f} bits a byte", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (planted, datatrove, scale, memory, each, learning)}
    for name in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(sys.argv[1]).absolute(), Path(folder))
