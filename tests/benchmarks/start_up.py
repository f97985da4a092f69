"""Seconds from `treadle train` to the end of its first step, for several installations by turns.

python tests/benchmarks/start_up.py .venv/bin/treadle OTHER/bin/treadle [-- RECIPE OVERRIDE...]

Each has a cache of its own. Its first run, which tokenizes and compiles, is the cold one.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 3
SHORT = ["train.steps=1", "train.eval_tokens=1024"]


def seconds_to_first_step(program, recipe, cache, run):
    command = [program, "train", *recipe, *SHORT, f"run.dir={run}"]
    environment = os.environ | {"TREADLE_CACHE": str(cache), "WANDB_MODE": "offline"}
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
    times = {program: [] for program in programs}
    with tempfile.TemporaryDirectory() as scratch:
        for turn in range(1 + ROUNDS):
            for number, program in enumerate(programs):
                own = Path(scratch, str(number))
                times[program].append(
                    seconds_to_first_step(program, recipe, own / "cache", own / str(turn))
                )
    for program, (cold, *warm) in times.items():
        print(f"{program}: cold {cold:.1f} s, warm {statistics.median(warm):.1f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
