"""The manual's plans for two large models. It writes their configs, so it downloads nothing.

python tests/benchmarks/planner_plans.py [NAME...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import treadle
from treadle_tools.planner import table

QWEN = {
    "model_type": "qwen3_moe", "vocab_size": 151_936, "num_hidden_layers": 48, "hidden_size": 2048,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": True, "tie_word_embeddings": False, "max_position_embeddings": 40_960,
}  # fmt: skip
LLAMA = {
    "model_type": "llama", "vocab_size": 128_256, "num_hidden_layers": 80, "hidden_size": 8192,
    "num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 28_672,
    "tie_word_embeddings": False, "max_position_embeddings": 131_072,
}  # fmt: skip
PLANS = {
    "qwen3-30b-a3b": (QWEN, "model=llama_moe launcher.nodes=2 train.seq_len=4096"),
    "llama-3.1-70b": (LLAMA, "model=llama launcher.nodes=8 train.seq_len=8192"),
}
SHARED = "data=synthetic launcher=slurm launcher.devices=8 train.global_batch=256"


def main():
    for name in sys.argv[1:] or PLANS:
        config, settings = PLANS[name]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            overrides = [*SHARED.split(), *settings.split(), f"model.pretrained={folder}"]
            began = time.process_time()
            result = treadle.check(treadle.Recipe(), overrides, gpu="h100-80gb", layouts=True)
        print(f"{name}: {result.plan['parameters']:,} parameters")
        print(*table.lines(result.layouts), sep="\n")
        print(f"Planned in {time.process_time() - began:.1f} CPU-seconds.\n", flush=True)


if __name__ == "__main__":
    main()
