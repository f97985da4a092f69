"""Times LoRA on Llama 3.1 8B's shape, in Treadle and in Unsloth: `compare.py CORPUS TOKENIZER`.

TOKENIZER is GPT-2's tokenizer.json. The model has random weights, and takes 16 GB of disk. Adapters
have rank 16 on all seven projections. A step is 8 full rows of 4,096 tokens, all of them targets.
The runs load and compile side by side, and then have the card one at a time, smallest first.
"""

import argparse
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
RUNS = {
    "nf4": ["model.adapter.base=nf4", "train.recompute=full", "train.micro_batch=1"],
    "unsloth nf4": ["nf4", "1", "2", "4"],
    "fp8": ["model.adapter.base=fp8", "train.micro_batch=2"],
    "bf16": ["train.micro_batch=2"],
    "unsloth bf16": ["bf16", "1", "2", "4"],
}


def start(name, options, model, folder):
    env = os.environ | {"TURN": str(folder)}
    if name.startswith("unsloth"):
        env["PYTHONPATH"] = os.pathsep.join([options.unsloth, env.get("PYTHONPATH", "")])
        command = [HERE / "unsloth_peer.py", model, *RUNS[name]]
    else:
        command = ["-m", "treadle", "train", HERE / "workload.py", f"run.dir={folder / 'run'}"]
        command += [f"model.pretrained={model}", f"data.paths={options.corpus}", *RUNS[name]]
    folder.mkdir()
    with (folder / "log").open("w") as log:
        return subprocess.Popen([sys.executable, *command], env=env, stdout=log, stderr=log)


def result(folder):
    if (folder / "peer.json").exists():
        return json.loads((folder / "peer.json").read_text())
    if not (folder / "run/kernels.json").exists():
        return {"error": (folder / "log").read_text()[-5000:]}
    rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    timed = [row["perf/tokens_per_s"] for row in rows[1:-1]]  # The last step is profiled.
    return {
        "tokens_per_s": round(statistics.median(timed)),
        "steps": [round(rate) for rate in timed],
        "peak_gib": round(rows[-1]["perf/peak_gib"], 1),
        "losses": [round(row["train/loss"], 3) for row in rows],
        "grad_norms": [round(row["train/grad_norm"], 3) for row in rows],
        **json.loads((folder / "run/kernels.json").read_text()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("tokenizer")
    parser.add_argument("--only", default="", help="a regular expression for the runs' names")
    parser.add_argument("--unsloth", default="", help="a folder that Unsloth is installed in")
    parser.add_argument("--out", type=Path, help="a JSON file for all results and profiles")
    options = parser.parse_args()
    names = [name for name in RUNS if re.search(options.only, name)]
    with tempfile.TemporaryDirectory() as scratch:
        model, results = Path(scratch, "model"), {}
        folders = {name: Path(scratch, name.replace(" ", "-")) for name in names}
        # Unsloth is slow to import, and waits for the model by itself.
        peers = [name for name in names if name.startswith("unsloth")]
        running = {name: start(name, options, model, folders[name]) for name in peers}
        subprocess.run(
            [sys.executable, HERE / "random_8b.py", options.tokenizer, model], check=True
        )
        running |= {n: start(n, options, model, folders[n]) for n in names if n not in peers}
        print("The model is written.", flush=True)
        for name, process in running.items():
            while process.poll() is None and not (folders[name] / "ready").exists():
                time.sleep(0.2)
        print("All are ready.", flush=True)
        for name in names:
            (folders[name] / "go").touch()
            running[name].wait()
            results[name] = result(folders[name])
            print(name, {k: v for k, v in results[name].items() if k != "kernels"}, flush=True)
            if options.out:
                options.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
