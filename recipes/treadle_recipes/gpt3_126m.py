"""GPT-3 126M with NeMo's settings: `treadle train gpt3_126m data.paths=corpus/*.jsonl`."""

from treadle import Recipe, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.models import GPT
from treadle_plugins.optimizers import AdamW
from treadle_plugins.schedules import Cosine
from treadle_plugins.tokenizers import HF

recipe = Recipe(
    data=conf(Text)(split=(99990, 8, 2)),
    tokenizer=conf(HF)(path="openai-community/gpt2"),
    model=conf(GPT)(layers=12, width=768, heads=12, dropout=0.1, init_std=0.023),
    optimizer=conf(AdamW)(lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1),
    # The hold is 100,000 of the 600,000 steps: as a share, it also suits shorter runs.
    schedule=conf(Cosine)(warmup=636, floor=0.1, hold="16.66667%"),
    train=Train(steps=600_000, seq_len=2048, global_batch=256, clip=1.0, eval_every=2000),
)
