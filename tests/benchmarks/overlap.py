"""Whether `fsdp2` issues its collectives early enough to overlap: `overlap.py [OVERRIDE...]`.

Two ranks share one GPU over NCCL, as in tests/test_nccl.py, and rank 0 profiles a step. Their
sockets are far slower than real links, so the times say nothing. What carries over is the order:
a collective can overlap if the rank's own kernels run while it does.
"""

import collections
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))
from card_readings import require_gpu

import ports
from one_gpu import node_variables

RUN = ["quickstart", "data=synthetic", "tokenizer=bytes", "model=llama", "model.layers=6"]
RUN += ["model.width=512", "model.heads=8", "train.seq_len=2048", "train.global_batch=128"]
RUN += ["train.micro_batch=32", "train.steps=3", "train.eval_tokens=0", "strategy=fsdp2"]
RUN += ["~callbacks.checkpoint", "+callbacks.profiler=profiler"]
RUN += ["callbacks.profiler.skip=2", "callbacks.profiler.steps=1"]


def kernels_of_a_step(overrides):
    with ports.reserved() as port, tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "treadle", "train", *RUN, *overrides]
        shared = os.environ | {"MASTER_PORT": str(port), "WANDB_MODE": "offline"}
        ranks = [
            subprocess.Popen([*command, f"run.dir={scratch}/run"], env=shared | own)
            for own in node_variables(2)
        ]
        assert [rank.wait() for rank in ranks] == [0, 0]
        (trace,) = Path(scratch, "run", "profile").glob("*.json")
        events = json.loads(trace.read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == "kernel"]


def overlaps(a, b):
    return a["ts"] < b["ts"] + b["dur"] and b["ts"] < a["ts"] + a["dur"]


def main(overrides):
    require_gpu()
    kernels = sorted(kernels_of_a_step(overrides), key=lambda kernel: kernel["ts"])
    matmuls = [k for k in kernels if re.search("nvjet|gemm|_matmul_kernel", k["name"])]
    marks = collections.defaultdict(str)
    for kernel in kernels:
        if kind := re.match(r"ncclDevKernel_([A-Za-z]+)", kernel["name"]):
            marks[kind[1]] += "+" if any(overlaps(kernel, matmul) for matmul in matmuls) else "."
    for kind, each in marks.items():
        print(f"{kind}: {each.count('+')} of {len(each)} ran beside a matmul; in order, {each}")


if __name__ == "__main__":
    main(sys.argv[1:])
