"""Tunes Llama 3.1 8B on chats with LoRA, on one GPU.

    treadle train llama31_8b_lora data.paths=chats.jsonl

Add `model.adapter.base=fp8` for more speed on an H100, or `model.adapter.base=nf4` and
`train.recompute=full` for a small card. docs/adapters.md has the figures.
"""

from treadle import Recipe, Run, Train, conf
from treadle_plugins.adapters import LoRA
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW
from treadle_plugins.schedules import Cosine

recipe = Recipe(
    data="treadle:chat",
    model=conf(Llama)(
        pretrained="meta-llama/Llama-3.1-8B-Instruct", adapter=conf(LoRA)(rank=16, alpha=32)
    ),
    optimizer=conf(AdamW)(lr=2e-4, weight_decay=0.0),
    schedule=conf(Cosine)(warmup="5%", floor=0.1),
    train=Train(epochs=2, seq_len=4096, global_batch=8),
    run=Run(stages=("prepare", "train", "export")),
)
