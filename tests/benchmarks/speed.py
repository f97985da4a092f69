"""Times Treadle and its tuned peers on one GPU: `speed.py CORPUS [--only PATTERN] [--rounds N]`.

Treadle runs through `treadle train`, on CORPUS, with its data loading and logging. A run's figure
is the mean over two log intervals after one of warm-up. In each round, Treadle and the peer take
the card by turns, and the table at the end has the rounds' medians. The first profiles a step.
It needs nvidia-ml-py, and the peers need transformers, torchtitan==0.3.0 and torchao.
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
from collections import defaultdict, namedtuple
from pathlib import Path

from card_readings import require_gpu
from shapes import SHAPES

HERE = Path(__file__).parent
FP8 = "train.precision=fp8"
FP8_HEAD = [FP8, "train.fp8_head=true"]
# With no warm-up, the whole 8B diverges at a higher rate, and the head redoes its largest losses.
LEAN = ["optimizer=lean_adamw", "optimizer.lr=1e-5"]
GRAPHS = "train.cuda_graphs=true"
FSDP = "strategy={_target_:turns.FSDP2InTurn}"

Run = namedtuple("Run", "shape micro_batch arguments against", defaults=[(), None])
"""A run whose name ends in `peer` is peers.py's. `against` names the run to compare it with."""

COMPARED = {
    "gpt3-126m": Run("gpt3-126m", 64, [], "gpt3-126m peer"),
    "gpt3-126m peer": Run("gpt3-126m", 64),
    "gpt3-126m dropout": Run("gpt3-126m-dropout", 64, [], "gpt3-126m dropout peer"),
    "gpt3-126m dropout peer": Run("gpt3-126m-dropout", 64),
    "bert-base": Run("bert-base", 256, [], "bert-base peer"),
    "bert-base peer": Run("bert-base", 128),
    "llama-1b": Run("llama-1b", 16, [], "llama-1b peer"),
    "llama-1b peer": Run("llama-1b", 16, ["--chunks=2"]),
    "llama-1b fp8": Run("llama-1b", "auto", [FP8], "llama-1b fp8 peer"),
    "llama-1b fp8 peer": Run("llama-1b", 16, ["--fp8"]),
    "llama-1b fp8 head": Run("llama-1b", "auto", FP8_HEAD, "llama-1b fp8 peer"),
    "llama-1b fsdp": Run("llama-1b", "auto", [FSDP], "llama-1b"),
    "llama-8b-8l": Run("llama-8b-8l", 2, [], "llama-8b-8l peer"),
    "llama-8b-8l peer": Run("llama-8b-8l", 2),
    "llama-8b-8l fp8": Run("llama-8b-8l", "auto", [FP8], "llama-8b-8l fp8 peer"),
    "llama-8b-8l fp8 peer": Run("llama-8b-8l", 2, ["--fp8"]),
    "llama-8b-8l fp8 head": Run("llama-8b-8l", "auto", FP8_HEAD, "llama-8b-8l fp8 peer"),
    "llama-8b-8l fsdp": Run("llama-8b-8l", "auto", [FSDP], "llama-8b-8l"),
    "llama-8b long steps": Run("llama-8b-long-steps", 3, LEAN),
    "llama-8b long steps fp8 graphs": Run("llama-8b-long-steps", 3, [*LEAN, *FP8_HEAD, GRAPHS]),
    "moe-6l": Run("moe-6l", "auto", [], "moe-6l peer"),
    "moe-6l peer": Run("moe-6l", 4),
}
# These run only if --only names them.
OTHERS = {
    "gpt3-126m selective": Run("gpt3-126m", 32, ["train.recompute=selective"]),
    "gpt3-126m full": Run("gpt3-126m", 64, ["train.recompute=full"]),
    "gpt3-126m uncompiled": Run("gpt3-126m", 32, ["train.compile=false"]),
    "llama-1b at 8": Run("llama-1b", 8),
    "llama-1b masked": Run("llama-1b", 16, ["objective.mask_documents=true"]),
    "llama-1b selective": Run("llama-1b", 16, ["train.recompute=selective"]),
    "llama-1b full": Run("llama-1b", 32, ["train.recompute=full"]),
    "llama-1b fsdp saving": Run(
        "llama-1b", 16, [FSDP, "+callbacks.save={_target_:treadle_recipe.SaveOnce}"]
    ),
    "llama-8b lean": Run("llama-8b", 2, LEAN),
    "llama-8b long steps fp8 head": Run("llama-8b-long-steps", 3, [*LEAN, *FP8_HEAD]),
    "llama-8b long steps graphs": Run("llama-8b-long-steps", 3, [*LEAN, GRAPHS]),
    "llama-1b fsdp each pass": Run("llama-1b", 16, [FSDP], "llama-1b"),
    "llama-8b-8l fsdp each pass": Run("llama-8b-8l", 2, [FSDP], "llama-8b-8l"),
    "moe-6l at 4": Run("moe-6l", 4, [], "moe-6l peer"),
}


class Started:
    """A run that imports and compiles, and then waits until `finish` gives it the card."""

    def __init__(self, name, run, options, scratch, profiled):
        self.is_peer = name.endswith("peer")
        self.folder = scratch / name.replace(" ", "-")
        self.log, lock = self.folder.with_suffix(".log"), self.folder.with_suffix(".lock")
        self.lock, self.ready = lock.open("w"), Path(f"{lock}.ready")
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        if self.is_peer:
            command = [HERE / "peers.py", run.shape, str(run.micro_batch)]
        else:
            is_bert = SHAPES[run.shape].family == "bert"
            tokenizer = options.bert_tokenizer if is_bert else options.tokenizer
            command = ["-m", "treadle", "train", HERE / "workloads.py", f"run.dir={self.folder}"]
            command += [f"data.paths={options.corpus}", f"tokenizer.path={tokenizer}"]
            command += [f"train.micro_batch={run.micro_batch}"]
            if not profiled:
                command += ["~callbacks.kernels", f"train.steps={3 * SHAPES[run.shape].interval}"]
        path = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
        env = os.environ | {"WORKLOAD": run.shape, "GPU_LOCK": str(lock), "PYTHONPATH": path}
        with self.log.open("w") as log:
            command = [sys.executable, *command, *run.arguments]
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def wait_until_ready(self):
        while not self.ready.exists() and self.process.poll() is None:
            time.sleep(0.2)

    def finish(self):
        self.lock.close()
        if self.process.wait():
            return {"error": self.log.read_text()[-3000:]}
        if self.is_peer:
            return json.loads(re.search(r'^{"tokens_per_s".*', self.log.read_text(), re.M)[0])
        rows = list(map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines()))
        rates = [row["perf/tokens_per_s"] for row in rows[1:3]]
        profile = self.folder / "kernels.json"
        return {
            "tokens_per_s": round(statistics.harmonic_mean(rates)),
            "intervals": [round(rate) for rate in rates],
            "mfu": round(statistics.harmonic_mean(row.get("perf/mfu", 0) for row in rows[1:3]), 3),
            "peak_gib": round(rows[2]["perf/peak_gib"], 1),
            "loss": round(rows[-1]["train/loss"], 3),
            **(json.loads(profile.read_text()) if profile.exists() else {}),
        }


def one_round(runs, options, profiled):
    """Yields each run's name and result, in order."""
    names = list(runs)
    for first in range(0, len(names), options.together):
        with tempfile.TemporaryDirectory() as scratch:
            group = names[first : first + options.together]
            started = {
                name: Started(name, runs[name], options, Path(scratch), profiled) for name in group
            }
            for run in started.values():  # No run is timed while another compiles.
                run.wait_until_ready()
            for name, run in started.items():
                yield name, run.finish()


def describe(result):
    if "error" in result:
        return result["error"]
    text = f"{result['tokens_per_s']:,} tokens/s, {result['peak_gib']} GiB"
    if "kinds" in result:
        kinds = ", ".join(f"{kind} {ms:.0f}" for kind, ms in result["kinds"].items())
        text += f" (predicted {result['predicted_gib']}) at micro-batch {result['micro_batch']}"
        text += f"; ms a step: {kinds}, first to last {result['span_ms']:.0f}; {result['card']}"
    return text


def print_medians(runs, results):
    rates = {
        name: [result["tokens_per_s"] for result in rounds if "error" not in result]
        for name, rounds in results.items()
    }
    medians = {name: statistics.median(found) for name, found in rates.items() if found}
    for name, median in medians.items():
        line = f"{name}: {median:,.0f} tokens/s, the median of {len(rates[name])}"
        if (other := runs[name].against) in medians:
            line += f"; {median / medians[other]:.3f} × {other}"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--only", help="a regular expression for the runs' names")
    parser.add_argument("--rounds", type=int, default=3)
    # A waiting run holds a little of the card, and the largest runs need nearly all of it.
    parser.add_argument("--together", type=int, default=8, help="runs that compile at once")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--bert-tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--out", type=Path, help="a JSON file for all results and profiles")
    options = parser.parse_args()
    require_gpu()
    runs = COMPARED
    if options.only:
        runs = {n: run for n, run in (COMPARED | OTHERS).items() if re.search(options.only, n)}
    results = defaultdict(list)
    for number in range(options.rounds):
        for name, result in one_round(runs, options, profiled=number == 0):
            results[name].append(result)
            print(f"{name}: {describe(result)}", flush=True)
            if options.out:
                options.out.write_text(json.dumps(results, indent=1))
    print_medians(runs, results)
    return any("error" in result for rounds in results.values() for result in rounds)


if __name__ == "__main__":
    sys.exit(main())
