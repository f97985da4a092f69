"""A tiny Llama that learns Python from your own standard library, in two minutes on a laptop."""

import sysconfig

from treadle import Recipe, Train, conf
from treadle_plugins.callbacks import Samples
from treadle_plugins.datasets import Text
from treadle_plugins.launchers import Local
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW
from treadle_plugins.tokenizers import BPE

recipe = Recipe(
    data=conf(Text)(
        paths=[sysconfig.get_path("stdlib")],
        include=["*.py"],
        exclude=["site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"],
        split=(95, 5),
        skip_bad=True,
    ),
    tokenizer=conf(BPE)(vocab_size=2048),
    model=conf(Llama)(layers=2, width=96, heads=4),
    optimizer=conf(AdamW)(lr=5e-3),
    launcher=conf(Local)(devices=1),
    callbacks={"samples": conf(Samples)(prompts=["def "])},
    train=Train(steps=1200, seq_len=64, global_batch=16, eval_tokens=32_768, compile=False),
)
