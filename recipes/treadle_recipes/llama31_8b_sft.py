"""Teaches the base Llama 3.1 8B to chat, by training all of its weights on conversations.

    treadle train llama31_8b_sft data.paths=chats.jsonl

docs/tuning.md has the shapes that the chats may take.
"""

from treadle import Recipe, Run, Train, conf
from treadle_plugins.callbacks import Checkpoint
from treadle_plugins.datasets import Chat
from treadle_plugins.launchers import Local
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW
from treadle_plugins.schedules import Cosine
from treadle_plugins.strategies import FSDP2

recipe = Recipe(
    data=conf(Chat)(),
    model=conf(Llama)(pretrained="meta-llama/Llama-3.1-8B"),
    optimizer=conf(AdamW)(lr=1e-5, weight_decay=0.0),
    schedule=conf(Cosine)(warmup="5%", floor=0.1),
    strategy=conf(FSDP2)(),
    launcher=conf(Local)(devices=4),
    callbacks={"checkpoint": conf(Checkpoint)(keep_best=1, keep_last=1)},
    train=Train(epochs=2, seq_len=2048, global_batch=16),
    run=Run(stages=("prepare", "train", "export")),
)
