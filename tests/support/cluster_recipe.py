"""A tiny run on text files, with switches for what goes wrong on clusters.

The switches are files in the folder that SWITCHES names.
"""

import json
import os
import random
import resource
import time
from dataclasses import dataclass
from pathlib import Path

from treadle import Callback, Recipe, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW

FILE = __file__
NVLS_LINE = "gpu-7:41:77 [0] transport/nvls.cc:598 NCCL WARN Cuda failure 1 'invalid argument'"


def switch(name):
    return Path(os.environ.get("SWITCHES", "/nonexistent"), name)


def write_corpus(folder):
    """Four files, so that there is something to shard. Returns the override that names them."""
    folder.mkdir()
    words, pick = ["wire", "gate", "clock", "reset", "latch", "the", "a"], random.Random(0)
    for part in range(4):
        rows = ({"text": " ".join(pick.choices(words, k=20))} for _ in range(30))
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.paths={folder}"


def break_nvls():
    """Fail as NCCL does on a faulty host: the cause is in its own log, and not in the error."""
    import torch.distributed as dist

    def all_reduce(*_, **__):
        name = os.environ["NCCL_DEBUG_FILE"].replace("%h", "gpu-7").replace("%p", str(os.getpid()))
        Path(name).write_text(f"\n{NVLS_LINE}\n")
        raise dist.DistBackendError("NCCL error: unhandled cuda error\nLast error:\nCuda failure 1")

    if os.environ.get("NCCL_NVLS_ENABLE") != "0" or switch("nvls-for-ever").exists():
        dist.all_reduce = all_reduce


@dataclass(kw_only=True)
class Corpus(Text):
    def prepare(self, codec, workspace):
        if switch("slow-prepare").exists():
            with switch("preparing").open("a") as file:
                file.write(f"{os.getpid()}\n")
            while switch("slow-prepare").exists():
                time.sleep(0.05)
        return super().prepare(codec, workspace)


@dataclass(kw_only=True)
class Mishaps(Callback):
    def __post_init__(self):
        if "TREADLE_LEASE" in os.environ and switch("nvls").exists():
            break_nvls()

    def on_start(self, ctx):
        if switch("").is_dir():
            seen = {"NOTE": os.environ.get("NOTE"), "shape": ctx.plan.shape}
            switch(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
            names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PYTORCH_CUDA_ALLOC_CONF")
            node = {name: os.environ.get(name) for name in names}
            node["files"] = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            switch(f"node-{os.environ['RANK']}.json").write_text(json.dumps(node))

    def on_step_end(self, ctx):
        from treadle.ranks import signals

        if ctx.step == 5 and switch("pause").exists():
            switch("paused").touch()
            while not signals.received():
                time.sleep(0.05)
        # One rank only: several would race to remove the switch.
        is_last = ctx.rank == ctx.plan.world_size - 1
        if ctx.step == 5 and is_last and switch("crash").exists():
            switch("crash").unlink()
            raise RuntimeError("a cosmic ray")


recipe = Recipe(
    data=conf(Corpus)(split=(90, 10)),
    tokenizer="bytes",
    model=conf(Llama)(layers=2, width=32, heads=4, kv_heads=2),
    optimizer=conf(AdamW)(lr=3e-3),
    callbacks={"wandb": None, "mishaps": conf(Mishaps)()},
    train=Train(steps=10, seq_len=16, global_batch=8, log_every=1, eval_every=5, eval_tokens=256),
)
