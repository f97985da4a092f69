"""A recipe that trains in a second, and ways to run and read it."""

import subprocess
import sys

from treadle import Recipe, Train, conf
from treadle_plugins.datasets import Synthetic
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW

FILE = __file__
TREADLE = [sys.executable, "-m", "treadle"]

recipe = Recipe(
    data=conf(Synthetic)(tokens=1000, held_out_tokens=170),
    tokenizer="bytes",
    model=conf(Llama)(layers=2, width=32, heads=4, kv_heads=2),
    optimizer=conf(AdamW)(lr=3e-3),
    callbacks={"wandb": None},
    train=Train(steps=10, seq_len=16, global_batch=8, log_every=1, eval_every=5),
)


def treadle(*arguments, **options):
    """Run the real command, and return the finished process."""
    command = [*TREADLE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def series(folder, name):
    return [row[name] for row in folder.metrics() if name in row]


def record(folder):
    """A run's metrics, without those that depend on the clock."""
    return [{k: v for k, v in row.items() if "perf/" not in k} for row in folder.metrics()]


def final_weights(folder):
    checkpoint = folder.checkpoints.select("last")
    read = checkpoint.weights()
    return {name: read(name) for name in checkpoint.manifest["shapes"]}
