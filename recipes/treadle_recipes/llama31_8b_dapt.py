"""Continues the pretraining of Llama 3.1 8B on a domain, with a tokenizer extended for it.

    treadle train llama31_8b_dapt data.paths=domain/*.jsonl

docs/continual-pretraining.md shows how to blend in general text against forgetting.
"""

from treadle import Recipe, Run, Train, conf
from treadle_plugins.callbacks import Checkpoint
from treadle_plugins.datasets import Text
from treadle_plugins.launchers import Local
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW
from treadle_plugins.schedules import Cosine
from treadle_plugins.strategies import FSDP2
from treadle_plugins.tokenizers import Extended

BASE = "meta-llama/Llama-3.1-8B-Instruct"

recipe = Recipe(
    data=conf(Text)(split=(90, 5, 5)),
    tokenizer=conf(Extended)(base=BASE, new_tokens=4096),
    model=conf(Llama)(pretrained=BASE),
    optimizer=conf(AdamW)(lr=1e-5, weight_decay=0.01),
    schedule=conf(Cosine)(warmup="10%", floor=0.1),
    strategy=conf(FSDP2)(),
    launcher=conf(Local)(devices=4),
    callbacks={"checkpoint": conf(Checkpoint)(keep_best=2, keep_last=1)},
    train=Train(steps=100, seq_len=1024, global_batch=32, eval_every=50),
    run=Run(stages=("prepare", "train", "export")),
)
