"""A small mixture of experts, trained on a database: give it as `data.path`."""

from treadle import Recipe, Train, conf
from treadle_moe.average import Average
from treadle_moe.dataset import SQLite
from treadle_moe.model import MoE
from treadle_plugins.optimizers import AdamW

recipe = Recipe(
    data=conf(SQLite)(),
    tokenizer="bytes",
    model=conf(MoE)(layers=2, width=64, experts=4),
    optimizer=conf(AdamW)(lr=3e-3),
    callbacks={"average": conf(Average)()},
    train=Train(steps=500, seq_len=64, global_batch=16, eval_tokens=16_384),
)
