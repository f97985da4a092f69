"""Tunes Llama 3.1 8B Instruct on pairs of a better and a worse reply.

    treadle train llama31_8b_dpo data.paths=pairs.jsonl

To go on from your own chat model, give its export as `model.pretrained`.
"""

from treadle_recipes.llama31_8b_sft import recipe as sft

recipe = sft.override(
    "data=treadle:pairs",
    "objective=treadle:dpo",
    "model.pretrained=meta-llama/Llama-3.1-8B-Instruct",
    "optimizer.lr=5e-7",
    "schedule.warmup=10%",
    "train.epochs=1",
    "train.seq_len=4096",  # A sequence holds both sides of a pair.
)
