"""What the fast paths do to the loss, on one GPU: `learning.py PATTERN CORPUS [OVERRIDE...]`.

PATTERN matches the start of a run's name.

precision   GPT-3 126M for 300 steps in eager fp32, tuned bf16 and FP8
long        a small Llama for 2,000 steps in bf16, in FP8, and in FP8 with the head too
tuning      AdamW for 105 million tokens and Muon for 55 million, at several learning rates
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from treadle import RunFolder

SHORT = ["gpt3_126m", "model.dropout=0", "train.steps=300", "train.global_batch=2"]
SHORT += ["data.split=99,1", "schedule.warmup=100", "optimizer.lr=3e-4"]
LONG = ["gpt3_126m", "model=llama", "model.layers=6", "model.width=512", "model.heads=8"]
LONG += ["train.steps=2000", "train.seq_len=1024", "train.global_batch=8", "data.split=95,5"]
LONG += ["schedule=cosine", "schedule.warmup=200", "optimizer.lr=6e-4"]
TIMED = ["gpt3_126m_tuned", "strategy={_target_:turns.SingleInTurn}"]


def rivals(adamw_steps, adamw_rates, muon_steps, muon_rates):
    sides = (("adamw", adamw_steps, adamw_rates), ("muon", muon_steps, muon_rates))
    return {
        f"{name} {lr}": [*TIMED, f"optimizer={name}", f"optimizer.lr={lr}", f"train.steps={steps}"]
        for name, steps, rates in sides
        for lr in rates
    }


RUNS = {
    "precision": {
        "fp32": [*SHORT, "train.precision=fp32", "train.compile=false"],
        "bf16": SHORT,
        "fp8": [*SHORT, "train.precision=fp8"],
    },
    "long": {
        "bf16": LONG,
        "bf16 again": LONG,  # A GPU's sums vary, so this shows the noise.
        "fp8": [*LONG, "train.precision=fp8"],
        "fp8 head": [*LONG, "train.precision=fp8", "train.fp8_head=true"],
    },
    "tuning": rivals(3200, (3e-4, 6e-4, 1.2e-3), 1680, (1e-3, 2e-3, 4e-3, 8e-3)),
}


def main(pattern, corpus, *overrides):
    runs = {f"{kind} {name}": run for kind, group in RUNS.items() for name, run in group.items()}
    shared = [f"data.paths={corpus}", "train.eval_every=0", "train.eval_tokens=262144"]
    shared += ["~callbacks.checkpoint", *overrides]
    with tempfile.TemporaryDirectory() as scratch:
        path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        env = {"GPU_LOCK": f"{scratch}/lock", **os.environ, "PYTHONPATH": path}
        running = {
            name: subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "treadle",
                    "train",
                    *run,
                    *shared,
                    f"run.dir={scratch}/{name}",
                ],
                env=env,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for name, run in runs.items()
            if re.match(pattern, name)
        }

        def report(name, process):
            output = process.communicate()[0]
            rows = RunFolder(Path(scratch, name)).metrics()
            print(f"{name}: {output[-1500:] if process.returncode else summary(rows)}", flush=True)

        with ThreadPoolExecutor(len(running)) as threads:
            list(threads.map(report, running, running.values()))
    return any(process.returncode for process in running.values())


def summary(rows):
    """The time is that of all tokens at the log intervals' median rate."""
    rate = statistics.median(row["perf/tokens_per_s"] for row in rows[1:])
    seconds = rows[-1]["train/tokens"] / rate
    losses = f"validation loss {rows[0]['val/loss']:.4f} → {rows[-1]['val/loss']:.4f}"
    return f"{losses} in {seconds:.1f} s, {rows[-1].get('perf/peak_gib', 0):.2f} GiB"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
