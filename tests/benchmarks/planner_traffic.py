"""The planner's bytes beside those that real runs on four CPU ranks send.

python tests/benchmarks/planner_traffic.py [CASE...]
"""

import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from counted_traffic import planned_and_counted

_SIZES = "model.layers=4 model.width=64 model.heads=4"
LLAMA, GPT = f"{_SIZES} model.kv_heads=4", f"model=gpt {_SIZES}"
GEMMA = f"model=gemma {LLAMA}"
MOE = f"model=llama_moe {LLAMA} model.experts=8 model.active=2 model.expert_ffn=32"
CASES = {
    "ddp": f"{LLAMA} strategy=ddp",
    "fsdp2": f"{LLAMA} strategy=fsdp2 train.precision=bf16",
    "fsdp2-once": f"{LLAMA} train.precision=bf16 strategy.reshard=false strategy.sum_once=true",
    "hsdp": f"{LLAMA} strategy.replicas=2 strategy.reshard=false",
    "lora": f"{LLAMA} strategy.tp=2 model.adapter=lora",
    "tp": f"{LLAMA} strategy=tp train.recompute=full",
    "gemma-tp": f"{GEMMA} strategy=tp train.recompute=full",
    "gpt-tp-fsdp2": f"{GPT} strategy.tp=2 train.recompute=full",
    "tp-cp": f"{LLAMA} strategy.tp=2 strategy.cp=2 train.recompute=selective",
    "pp": f"{LLAMA} strategy.pp=4",
    "pp-fsdp2": f"{LLAMA} strategy.pp=2 strategy.interleave=2",
    "pp-tp": f"{LLAMA} strategy.pp=2 strategy.tp=2 model.tied=false",
    "moe-tp-fsdp2": f"{MOE} strategy.tp=2",
    "ep": f"{MOE} strategy.ep=4",
    "ep-fsdp2": f"{MOE} strategy.ep=2 train.recompute=full",
    "ep-tp": f"{MOE} strategy.ep=4 strategy.tp=2 model.shared=1",
    "pp-ep": f"{MOE} strategy.pp=2 strategy.ep=2",
}


def main():
    print(f"{'case':<14}{'planned':>12}{'counted':>12}{'error':>8}")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"TREADLE_RUNS": f"{folder}/runs", "TREADLE_CACHE": f"{folder}/cache"}
            planned, counted = planned_and_counted(CASES[name], name)
        error = planned / counted - 1
        print(f"{name:<14}{planned:>12,.0f}{counted:>12,.0f}{error:>+8.1%}", flush=True)


if __name__ == "__main__":
    main()
