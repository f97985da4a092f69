"""A recipe and a plugin as they were written for the first release. Never edit this file."""

import os
import signal
from dataclasses import dataclass

from treadle import Callback, Recipe, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW
from treadle_plugins.tokenizers import Bytes


@dataclass(kw_only=True)
class Counter(Callback):
    """Has plain and sharded state, and logs both."""

    stop_at: int = 0

    def __post_init__(self):
        self.steps, self.total = 0, None

    def on_step_end(self, ctx):
        weight = ctx.engine.parameters["norm.weight"]
        self.steps += 1
        self.total = weight.like(weight.local + (self.total.local if self.total else 0))
        ctx.log({"counter/steps": self.steps, "counter/total": self.total.gather().sum()})
        if ctx.step == self.stop_at:
            os.kill(os.getpid(), signal.SIGUSR1)

    def state_dict(self):
        return {"steps": self.steps, "total": self.total}

    def load_state_dict(self, state):
        self.steps, self.total = state["steps"], state["total"]


recipe = Recipe(
    data=conf(Text)(paths=["corpus.jsonl"], split=(80, 20)),
    tokenizer=conf(Bytes)(),
    model=conf(Llama)(layers=1, width=8, heads=2),
    optimizer=conf(AdamW)(lr=1e-2),
    callbacks={"counter": conf(Counter)(), "wandb": None},
    train=Train(steps=6, seq_len=16, global_batch=4, log_every=1, eval_every=3, precision="fp32"),
)
