"""GPT-3 20B with NeMo's settings, which were made for 64 nodes of 8 GPUs.

treadle train gpt3_20b data.paths=corpus/*.jsonl launcher=slurm launcher.nodes=64 launcher.devices=8
"""

from treadle_recipes.gpt3_5b import recipe as smaller

recipe = smaller.override(
    "model.layers=44",
    "model.width=6144",
    "model.heads=48",
    "model.init_std=0.008165",
    "optimizer.lr=1.4e-4",
    "strategy.tp=2",
)
