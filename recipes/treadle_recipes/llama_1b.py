"""A Llama of 1.1B parameters from scratch: `treadle train llama_1b data.paths=corpus/*.jsonl`.

It has the blocks of Llama 3.2 1B, a tokenizer fitted to the corpus, and 20 tokens a parameter.
"""

from treadle import Recipe, Run, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW
from treadle_plugins.schedules import Cosine
from treadle_plugins.tokenizers import BPE

recipe = Recipe(
    data=conf(Text)(split=(998, 1, 1)),
    tokenizer=conf(BPE)(vocab_size=49_152),
    model=conf(Llama)(layers=16, width=2048, heads=32, kv_heads=8, ffn=8192, rope_base=500_000),
    optimizer=conf(AdamW)(lr=4e-4, betas=(0.9, 0.95), weight_decay=0.1),
    schedule=conf(Cosine)(warmup="2%", floor=0.1),
    train=Train(tokens=22_000_000_000, seq_len=2048, global_batch=256),
    run=Run(stages=("prepare", "train", "export")),
)
