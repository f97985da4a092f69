"""`llama31_8b_lora` at a size for a CPU: `treadle train smollm2_lora data.paths=chats.jsonl`."""

from treadle_recipes.llama31_8b_lora import recipe as large

recipe = large.override(
    "model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct",
    "optimizer.lr=5e-4",
    "train.seq_len=512",
    "train.global_batch=4",
    "train.eval_tokens=16384",
)
