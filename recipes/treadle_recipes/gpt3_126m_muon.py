"""GPT-3 126M for a short run on one GPU, of about 10M tokens: Muon, small batches, one epoch."""

from treadle import Train, conf
from treadle_plugins.optimizers import Muon
from treadle_plugins.schedules import WSD
from treadle_recipes import gpt3_126m

recipe = gpt3_126m.recipe.replace(
    optimizer=conf(Muon)(lr=4e-3),
    schedule=conf(WSD)(warmup="10%", decay="50%"),
    train=Train(epochs=1, seq_len=2048, global_batch=16),
).override("model.dropout=0", "data.split=99,1")
