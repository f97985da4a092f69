"""Seconds from `treadle train` to the end of its first step, for several installations by turns.

python tests/benchmarks/start_up.py .venv/bin/treadle OTHER/bin/treadle [-- RECIPE OVERRIDE...]

Each has its own caches. The tokens are prepared first, and then runs with a cold and a warm compile
cache take turns.
"""

import collections
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = int(os.environ.get("ROUNDS", 3))
SHORT = ["train.steps=1", "train.eval_tokens=1024"]


def prepare(program, recipe, own):
    command = [program, "prepare", *recipe, f"run.cache={own}/cache", f"run.dir={own}/prepared"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def seconds_to_first_step(program, recipe, cache, compiled, run):
    command = [program, "train", *recipe, *SHORT, f"run.dir={run}"]
    environment = os.environ | {
        "TREADLE_CACHE": str(cache),
        "TORCHINDUCTOR_CACHE_DIR": str(compiled),
        "TRITON_CACHE_DIR": str(compiled / "triton"),
        "WANDB_MODE": "offline",
    }
    start, seconds = time.perf_counter(), None
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            if seconds is None and line.startswith("step 1/1"):
                seconds = time.perf_counter() - start
    assert process.returncode == 0 and seconds, command
    return seconds


def main(words):
    cut = words.index("--") if "--" in words else len(words)
    programs, recipe = words[:cut], words[cut + 1 :] or ["quickstart"]
    times = [collections.defaultdict(list) for _ in programs]
    with tempfile.TemporaryDirectory() as scratch:
        for number, program in enumerate(programs):
            prepare(program, recipe, Path(scratch, str(number)))
        for kind in ["cold", "warm"] * ROUNDS:
            for number, program in enumerate(programs):
                own = Path(scratch, str(number))
                if kind == "cold":
                    shutil.rmtree(own / "compiled", ignore_errors=True)
                folders = (own / "cache", own / "compiled", own / "run")
                times[number][kind].append(seconds_to_first_step(program, recipe, *folders))
                print(f"{program}, {kind}: {times[number][kind][-1]:.1f} s", flush=True)
                shutil.rmtree(own / "run")
    for program, kinds in zip(programs, times, strict=True):
        medians = (f"{kind} {statistics.median(each):.1f} s" for kind, each in kinds.items())
        print(f"{program}: {', '.join(medians)}")


if __name__ == "__main__":
    main(sys.argv[1:])
