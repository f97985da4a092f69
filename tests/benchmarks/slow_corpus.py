"""`bert_mlm` on 2 processes with train.timeout=10, on a corpus that takes 70 s to prepare.

Run it with `python tests/benchmarks/slow_corpus.py`. The corpus is slow because it sleeps.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from treadle import LocalPath, RunFolder, conf
from treadle.data import DocumentDataset
from treadle_recipes.bert_mlm import recipe as bert_mlm

WORDS = ["the", "clock", "drives", "a", "register", "and", "resets", "every", "counter"]


@dataclass(kw_only=True)
class Slow(DocumentDataset):
    readings: LocalPath = "readings.txt"
    """Gets a line each time that the corpus is read."""

    def version(self):
        return "1"

    def documents(self):
        with Path(self.readings).open("a") as file:
            print(f"rank {os.environ.get('RANK')}", file=file)
        rng = random.Random(0)
        for _ in range(700):
            time.sleep(0.1)
            yield " ".join(rng.choices(WORDS, k=60))


recipe = bert_mlm.replace(data=conf(Slow)(split=(95, 5))).override(
    *("launcher.devices=2", "train.timeout=10", "~callbacks.wandb"),
    *("model.layers=2", "model.width=64", "train.seq_len=64", "train.global_batch=8"),
    *("train.steps=20", "optimizer.lr=1e-3"),
)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "treadle", "train", __file__]
        command += ["run.dir=run", "run.cache=cache", "data.readings=readings.txt"]
        for attempt in ("first", "again"):
            began = time.monotonic()
            subprocess.run(command, cwd=scratch, check=True)
            readings = Path(scratch, "readings.txt").read_text().splitlines()
            print(
                f"{attempt}: {time.monotonic() - began:.0f} s, corpus read {len(readings)} time(s)"
            )
        assert readings == ["rank None"], readings
        assert RunFolder(Path(scratch, "run")).status()["stages"] == ["train", "export"]


if __name__ == "__main__":
    main()
