"""GPT-3 5B with NeMo's settings, which were made for 16 nodes of 8 GPUs.

treadle train gpt3_5b data.paths=corpus/*.jsonl launcher=slurm launcher.nodes=16 launcher.devices=8
"""

from treadle_recipes.gpt3_126m import recipe as small

recipe = small.override(
    "model.layers=24",
    "model.width=4096",
    "model.heads=32",
    "model.init_std=0.01",
    "optimizer.lr=1.6e-4",
    "schedule.warmup=115",  # The hold stays a sixth of the run: 12,500 steps.
    "strategy=fsdp2",
    "train.steps=75000",
    "train.global_batch=2048",
    "run.stages=prepare,train,export",
)
