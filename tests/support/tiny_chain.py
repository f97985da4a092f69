"""A chain with every kind of step, and a way to kill it in the middle of each."""

import json
import os
import signal
from dataclasses import dataclass

import chats
from treadle import Callback, Chain, LocalPath, Recipe, Train, conf
from treadle_plugins.callbacks import Checkpoint
from treadle_plugins.datasets import Chat, Text
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW

FILE = __file__
STEPS = ["first", "second", "mean", "tune", "measure", "ship"]


def write_inputs(folder):
    """Returns the overrides that name them."""
    rows = chats.random_chats(60, turns=1)
    texts = [{"text": " ".join(m["content"] for m in row["messages"]) * 3} for row in rows]
    for name, values in (("text", texts), ("chats", rows)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in values))
    return [f"text={folder}/text.jsonl", f"chats={folder}/chats.jsonl"]


def kill(*_):
    os.killpg(0, signal.SIGKILL)


@dataclass(kw_only=True)
class Killer(Callback):
    def on_step_end(self, ctx):
        if ctx.step == 3 and ctx.plan.run.name == f"tiny_chain-{os.environ.get('KILL_IN')}":
            kill()


def arm():
    """The other steps die with a part of their result written."""
    from treadle_plugins.formats import gguf_model, merging
    from treadle_tools.chains import comparison

    places = {
        "mean": (merging.Merge, "_merged"),
        "measure": (comparison, "write_text"),
        "ship": (gguf_model, "_converted"),
    }
    if place := places.get(os.environ["KILL_IN"]):
        setattr(*place, kill)


def steps(text: LocalPath, chats: LocalPath):
    first = Recipe(
        data=conf(Text)(paths=[text], split=(70, 15, 15)),
        tokenizer="bytes",
        model=conf(Llama)(layers=1, width=32, heads=2),
        optimizer=conf(AdamW)(lr=3e-3),
        callbacks={
            "wandb": None,
            "checkpoint": conf(Checkpoint)(every=2),
            "killer": conf(Killer)(),
        },
        train=Train(steps=4, seq_len=96, global_batch=2, log_every=1, eval_tokens=192),
    )
    later = first.replace(model=None, tokenizer=None)
    tune = later.replace(data=conf(Chat)(paths=[chats], split=(70, 15, 15)))
    return {
        "first": first,
        "second": Chain.Train(later.override("run.seed=1"), start="first"),
        "mean": Chain.Merge(["first", "second"], weights=[1, 3]),
        "tune": Chain.Train(tune, start="mean"),
        "measure": Chain.Evaluate(["first", "tune"], held_out=["first", "tune"]),
        "ship": Chain.Export("tune", format="gguf"),
    }


chain = Chain(steps)
