"""A mixture of experts from scratch, on one H100: `treadle train moe_2b data.paths=corpus/*.jsonl`.

It has 1.7B parameters, of which a token uses 0.29B. It is Qwen3-MoE's architecture, and is exported
as that.
"""

from treadle import Recipe, Run, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.models import LlamaMoE
from treadle_plugins.optimizers import AdamW
from treadle_plugins.schedules import Cosine
from treadle_plugins.tokenizers import BPE

recipe = Recipe(
    data=conf(Text)(split=(998, 1, 1)),
    tokenizer=conf(BPE)(vocab_size=49_152),
    model=conf(LlamaMoE)(
        layers=16, width=1024, heads=16, kv_heads=4, experts=64, active=8, expert_ffn=512
    ),
    optimizer=conf(AdamW)(lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1),
    schedule=conf(Cosine)(warmup="2%", floor=0.1),
    train=Train(tokens=16_000_000_000, seq_len=2048, global_batch=256),
    run=Run(stages=("prepare", "train", "export")),
)
