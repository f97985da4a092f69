"""Times Treadle and its fastest peers on one GPU: `speed.py CORPUS [--only PATTERN]`.

Treadle runs through `treadle train`, on CORPUS, with its data loading and logging. Each figure is
the mean over two log intervals after one of warm-up; one more step is profiled. The peers need
transformers, torchtitan==0.2.2 and torchao. All runs start together and take turns on the card.
"""

import argparse
import fcntl
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
FP8 = "train.precision=fp8"

# Name: shape, micro-batch, and Treadle's overrides or the peer.
RUNS = {
    "gpt3-126m": ("gpt3-126m", 64, []),
    "gpt3-126m peer": ("gpt3-126m", 32, "transformers+compile"),
    "llama-1b": ("llama-1b", 16, []),
    "llama-1b peer": ("llama-1b", 8, "torchtitan"),
    "llama-1b at 8": ("llama-1b", 8, []),
    "llama-1b masked": ("llama-1b", 16, ["objective.mask_documents=true"]),
    "llama-1b fp8": ("llama-1b", 16, [FP8]),
    "llama-1b fp8 peer": ("llama-1b", 8, "torchtitan+fp8"),
    "llama-1b fsdp": ("llama-1b", 16, []),
    "llama-1b fsdp peer": ("llama-1b", 8, "torchtitan+fsdp"),
    "llama-8b-8l": ("llama-8b-8l", 2, []),
    "llama-8b-8l peer": ("llama-8b-8l", 1, "torchtitan"),
    "llama-8b-8l fp8": ("llama-8b-8l", 2, [FP8]),
    "llama-8b-8l fp8 peer": ("llama-8b-8l", 1, "torchtitan+fp8"),
    "llama-8b-8l fsdp": ("llama-8b-8l", 2, []),
    "llama-8b-8l fsdp peer": ("llama-8b-8l", 1, "torchtitan+fsdp"),
    "llama-8b lean": ("llama-8b", 2, ["optimizer=lean_adamw"]),
    "llama-1b fsdp saving": (
        "llama-1b",
        16,
        ["+callbacks.save={_target_:treadle_recipe.SaveOnce}"],
    ),
    "gpt3-126m selective": ("gpt3-126m", 32, ["train.recompute=selective"]),
    "gpt3-126m full": ("gpt3-126m", 64, ["train.recompute=full"]),
    "gpt3-126m uncompiled": ("gpt3-126m", 32, ["train.compile=false"]),
    "llama-1b selective": ("llama-1b", 16, ["train.recompute=selective"]),
    "llama-1b full": ("llama-1b", 32, ["train.recompute=full"]),
}


def start(name, run, shared, folder):
    shape, micro_batch, how = run
    env = os.environ | {"WORKLOAD": shape, "GPU_LOCK": str(folder.parent / "lock")}
    env |= {"WORKLOAD_FSDP": "1"} if "fsdp" in name else {}
    if isinstance(how, str):
        command = [HERE / "peers.py", how, shape, str(micro_batch)]
    else:
        command = ["-m", "treadle", "train", HERE / "workloads.py", f"run.dir={folder}"]
        command += [f"train.micro_batch={micro_batch}", *shared, *how]
    with folder.with_suffix(".log").open("w") as log:
        return subprocess.Popen([sys.executable, *command], env=env, stdout=log, stderr=log)


def result(run, folder):
    if isinstance(run[2], str):
        lines = folder.with_suffix(".log").read_text().splitlines()
        return json.loads(next(line for line in lines if line.startswith('{"tokens_per_s"')))
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    timed = rows[1:3]
    return {
        "tokens_per_s": round(statistics.harmonic_mean(row["perf/tokens_per_s"] for row in timed)),
        "mfu": round(statistics.harmonic_mean(row.get("perf/mfu", 0) for row in timed), 3),
        "peak_gib": round(timed[-1]["perf/peak_gib"], 1),
        "intervals_s": [
            round(rows[0]["train/tokens"] / r["perf/tokens_per_s"], 2) for r in rows[:3]
        ],
        "loss": round(rows[-1]["train/loss"], 3),
        **json.loads((folder / "kernels.json").read_text()),
    }


def measure(runs, shared, scratch, settle, report):
    """Call `report` with each run's name and result, as they finish."""
    folders = {name: scratch / name.replace(" ", "-") for name in runs}
    with (scratch / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        running = {name: start(name, run, shared, folders[name]) for name, run in runs.items()}
        settle()  # So that no run is timed while others keep the CPUs busy with their imports.
    while running:
        time.sleep(0.2)
        for name in [name for name, process in running.items() if process.poll() is not None]:
            if running.pop(name).returncode:
                report(name, {"error": folders[name].with_suffix(".log").read_text()[-1500:]})
            else:
                report(name, result(runs[name], folders[name]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--only", default="", help="a regular expression for the runs' names")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--settle", type=float, default=30, help="seconds to allow for imports")
    parser.add_argument("--out", type=Path, help="a JSON file for all results and profiles")
    options = parser.parse_args()
    runs = {name: run for name, run in RUNS.items() if re.search(options.only, name)}
    shared = [f"data.paths={options.corpus}", f"tokenizer.path={options.tokenizer}"]
    results = {}

    def report(name, found):
        results[name] = found
        kinds = ", ".join(f"{kind} {ms:.0f}" for kind, ms in found.get("kinds", {}).items())
        figures = (
            found.get("error") or f"{found['tokens_per_s']:,} tokens/s, {found['peak_gib']} GiB"
        )
        figures += f" (predicted {found['predicted_gib']})" if "predicted_gib" in found else ""
        print(f"{name}: {figures}" + (f"; ms a step: {kinds}" if kinds else ""), flush=True)
        if options.out:
            options.out.write_text(json.dumps(results, indent=1))

    with tempfile.TemporaryDirectory() as scratch:
        measure(runs, shared, Path(scratch), lambda: time.sleep(options.settle), report)
    rates = {name: found["tokens_per_s"] for name, found in results.items() if "error" not in found}
    for name in runs:
        if name in rates and f"{name} peer" in rates:
            print(f"{name}: {rates[name] / rates[f'{name} peer']:.3f} × {RUNS[f'{name} peer'][2]}")


if __name__ == "__main__":
    main()
