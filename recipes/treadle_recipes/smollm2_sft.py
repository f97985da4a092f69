"""`llama31_8b_sft` at a size for a CPU: `treadle train smollm2_sft data.paths=chats.jsonl`."""

from treadle_recipes.llama31_8b_sft import recipe as large

recipe = large.override(
    "model.pretrained=HuggingFaceTB/SmolLM2-135M",
    "optimizer.lr=2e-4",  # This model was pretrained at 3e-3, ten times Llama's rate.
    "schedule.warmup=10%",
    "strategy=auto",
    "launcher.devices=1",
    "train.epochs=1",
    "train.seq_len=512",
    "train.global_batch=2",
    "train.eval_tokens=16384",
)
