"""Pipeline and expert parallelism against one process, in fp32 on the CPU.

    python tests/benchmarks/layout_parity.py [MODEL:LAYOUT ...]

It prints the largest relative difference over ten steps. `MODEL:moving` is one run that is stopped
after each step, and resumed on the next layout.
"""

import functools
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))
import divided


def main(cases):
    one_process = functools.cache(divided.one_process)
    worst = 0
    for case in cases:
        model, layout = case.split(":")
        if layout == "moving":
            run = divided.moved(model, [*divided.REQUIRED, "pp2-interleaved", "one"])
        else:
            run = divided.trained(model, layout)
        gaps = divided.gaps(run, one_process(model))
        same = run.texts() == one_process(model).texts()
        figures = "  ".join(f"{name} {gap:.1e}" for name, gap in gaps.items())
        print(f"{case:38} {figures}  samples {'equal' if same else 'DIFFER'}", flush=True)
        worst = max(worst, *gaps.values(), not same)
    return worst > 1e-5


if __name__ == "__main__":
    every = [f"{m}:{each}" for m in ("moe-loss", "moe-bias") for each in divided.REQUIRED]
    every += ["moe-bias:moving", "moe-muon:pp2-ep2", "moe-muon:ep2-fsdp2", "gemma:pp2-tp2"]
    every += [f"{m}:{each}" for m in ("llama", "gpt") for each in ("pp2", "pp2-fsdp2", "pp2-tp2")]
    every += [f"moe-loss:{each}" for each in divided.LAYOUTS if each not in divided.REQUIRED]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TREADLE_RUNS=f"{scratch}/runs", TREADLE_CACHE=f"{scratch}/cache")
        sys.exit(main(sys.argv[1:] or every))
