"""The recipe of load_and_save.py: Llama 3.1 8B for one short step, printing how long things took.

It uses only what the first release offered.
"""

import time
from dataclasses import dataclass

from treadle import Callback, Recipe, Train, conf
from treadle_plugins.datasets import Synthetic
from treadle_plugins.models import Llama
from treadle_plugins.strategies import Single

began = {}


def report(what):
    if what in began:
        print(f"\ntimed {what} {time.perf_counter() - began.pop(what)}", flush=True)


@dataclass(kw_only=True)
class TimedSingle(Single):
    def build(self, *arguments):
        engine = super().build(*arguments)
        began["load"] = time.perf_counter()
        return engine


@dataclass(kw_only=True)
class Stopwatch(Callback):
    def on_start(self, ctx):
        report("load")
        print(f"\ntimed until {time.time()}", flush=True)

    def on_end(self, ctx):
        began["save"] = time.perf_counter()

    def on_checkpoint(self, ctx):
        report("save")


recipe = Recipe(
    data=conf(Synthetic)(),
    tokenizer="bytes",
    model=conf(Llama)(layers=32, width=4096, heads=32, kv_heads=8, ffn=14_336),
    optimizer="lean_adamw",
    strategy=conf(TimedSingle)(),
    callbacks={"wandb": None, "stopwatch": conf(Stopwatch)()},
    train=Train(steps=1, seq_len=16, global_batch=1, eval_tokens=0, compile=False),
)
