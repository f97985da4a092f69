"""`llama31_8b_dpo` at a size for a CPU: `treadle train smollm2_dpo data.paths=pairs.jsonl`."""

from treadle_recipes.llama31_8b_dpo import recipe as large

recipe = large.override(
    "model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct",
    "optimizer.lr=2e-5",
    "strategy=auto",
    "launcher.devices=1",
    "train.seq_len=1024",
    "train.global_batch=2",
    "train.eval_tokens=16384",
)
