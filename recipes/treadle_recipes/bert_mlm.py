"""BERT-base from scratch: `treadle train bert_mlm data.paths=corpus/*.jsonl`.

To go on from Google's weights, add `model.pretrained=google-bert/bert-base-uncased`.
"""

from treadle import Recipe, Run, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.models import Bert
from treadle_plugins.objectives import MLM
from treadle_plugins.optimizers import AdamW
from treadle_plugins.schedules import Linear
from treadle_plugins.tokenizers import HF

recipe = Recipe(
    data=conf(Text)(split=(98, 1, 1)),
    tokenizer=conf(HF)(path="google-bert/bert-base-uncased"),
    model=conf(Bert)(dropout=0.1),
    objective=conf(MLM)(),
    optimizer=conf(AdamW)(lr=1e-4, betas=(0.9, 0.999), weight_decay=0.01),
    schedule=conf(Linear)(warmup="1%", floor=0.0),
    train=Train(steps=1_000_000, seq_len=512, global_batch=256),
    run=Run(stages=("prepare", "train", "export")),
)
