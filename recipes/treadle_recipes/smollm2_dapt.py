"""`llama31_8b_dapt` at a size for a CPU: `treadle train smollm2_dapt data.paths=domain/*.jsonl`."""

from treadle_recipes.llama31_8b_dapt import recipe as large

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"

recipe = large.override(
    f"model.pretrained={BASE}",
    f"tokenizer.base={BASE}",
    "tokenizer.new_tokens=1024",
    "optimizer.lr=4e-4",  # This model was pretrained at 3e-3, ten times Llama's rate.
    "strategy=auto",
    "launcher.devices=1",
    "train.steps=80",
    "train.seq_len=256",
    "train.global_batch=4",
    "train.eval_every=20",
    "train.eval_tokens=32768",
)
