"""`llama31_8b_assistant` at a size for a CPU.

    treadle train smollm2_assistant corpus=domain/*.jsonl questions=questions.jsonl

docs/continual-pretraining.md goes through it.
"""

from treadle_recipes.llama31_8b_assistant import chain as large

chain = large.override(
    "base=HuggingFaceTB/SmolLM2-135M",
    "instruct=HuggingFaceTB/SmolLM2-135M-Instruct",
    "strategy=auto",
    "launcher.devices=1",
    "train.eval_tokens=4096",
    "train.eval_every=50",
    "adapt.tokenizer.new_tokens=1024",
    "adapt.optimizer.lr=3e-4",  # This model was pretrained at 3e-3, ten times Llama's rate.
    "adapt.train.steps=100",
    "adapt.train.seq_len=256",
    "adapt.train.global_batch=4",
    "tune.train.seq_len=512",
    "tune.train.global_batch=1",
    "tune.optimizer.lr=2e-4",
)
