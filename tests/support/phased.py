"""A blend in which every token is a number of its own, so that a row tells where it came from."""

from dataclasses import dataclass

import numpy as np

import faulty
from treadle import Callback, Config, Dataset, Job, Prepared, Recipe, Train, conf
from treadle.data import Packed
from treadle_plugins.datasets import Blend
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW

FILE = __file__
FIRST_IDS = {"a": 0, "b": 40, "c": 80}


class _Stream:
    """Each four tokens spell their own place: the source, two digits of base 40, and a filler."""

    def __init__(self, first_id, length):
        group = np.arange(length // 4 + 1)
        columns = [0 * group + first_id + 128, group // 40, group % 40 + 40, 0 * group + 100]
        self.tokens = np.stack(columns, axis=1).ravel()[: length + 1]

    def __len__(self):
        return len(self.tokens)

    def read(self, start, stop):
        return self.tokens[start:stop], np.zeros(0, np.int64)


@dataclass(kw_only=True)
class Numbered(Dataset):
    name: str
    tokens: int = 1600

    def prepare(self, codec, workspace):
        return Prepared(fingerprint=f"{self.name} {self.tokens}")

    def open(self, prepared, codec, split, window, seed):
        length = self.tokens if split == "train" else 64
        return Packed(_Stream(FIRST_IDS[self.name], length), codec, window, seed)


@dataclass(kw_only=True)
class BadBatch(Callback):
    """The loss of `step` isn't finite, until the run has skipped some samples."""

    step: int

    def on_start(self, ctx):
        def spoil(_block, _inputs, output):
            return output * float("nan") if ctx.step == self.step and not ctx.skipped else output

        ctx.engine.blocks[0].register_forward_hook(spoil)


def places(row):
    """The source and the number of each group of four tokens in a row."""
    names = {first + 128: name for name, first in FIRST_IDS.items()}
    groups = np.array(row[: len(row) // 4 * 4]).reshape(-1, 4).tolist()
    return [(names[source], high * 40 + low - 40) for source, high, low, _ in groups]


def rows_by_step(folder):
    """What the model was given. If a step was taken twice, both are there."""
    found = {}
    for entry in faulty.witnessed(folder, "rows"):
        found.setdefault(entry["step"], []).extend(map(tuple, entry["rows"]))
    return {step: sorted(rows) for step, rows in sorted(found.items())}


def prepared(*overrides):
    job = Job(Config.resolve(FILE, overrides))
    job.prepare_data()
    return job.plan


recipe = Recipe(
    data=conf(Blend)(
        sources={name: conf(Numbered)(name=name) for name in FIRST_IDS},
        weights={"a": 3, "b": 1, "c": 0},
    ),
    tokenizer="bytes",
    model=conf(Llama)(layers=1, width=16, heads=2),
    optimizer=conf(AdamW)(lr=3e-3),
    callbacks={
        "wandb": None,
        "fault": conf(faulty.Fault)(),
        "witness": conf(faulty.Witness)(on=True),
    },
    train=Train(tokens=2048, seq_len=16, global_batch=8, log_every=1, eval_every=4),
)
