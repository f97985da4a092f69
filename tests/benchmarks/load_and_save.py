"""Seconds to draw, save and reload a large model, for several installations by turns.

python tests/benchmarks/load_and_save.py .venv/bin/treadle OTHER/bin/treadle [-- OVERRIDE...]

The model is that of timed_weights.py, without Llama's large vocabulary. A save ends when it is on
the disk and committed. To reload is to verify that checkpoint and start a child run from its
weights and optimizer, with none of it in the page cache. TMPDIR chooses the disk.
The child saves nothing, but asks for the room: SPARE can put it on another disk, and RELOAD=0
leaves it out.

With PRETRAINED set to a model's folder, such as lora/random_8b.py writes, it times only how long
the whole command takes to have that model's weights in place, again from the disk.
"""

import collections
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROUNDS = int(os.environ.get("ROUNDS", 3))
RECIPE = Path(__file__).with_name("timed_weights.py")


def timed(program, *overrides):
    done = subprocess.run([program, "train", RECIPE, *overrides], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return {what: float(s) for what, s in re.findall(r"^timed (\w+) (\S+)", done.stdout, re.M)}


def seconds_to_load(program, *overrides):
    """The command is ended as soon as its weights are in place."""
    command, began = [program, "train", RECIPE, *overrides], time.time()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        until = next((line for line in process.stdout if line.startswith("timed until")), None)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    psutil.wait_procs(children, timeout=10)  # They end with it.
    assert until, command
    return float(until.split()[-1]) - began


def drop_from_cache(folder):
    for path in Path(folder).rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_turn(program, overrides, scratch):
    overrides = [*overrides, f"run.cache={scratch}/cache"]
    if folder := os.environ.get("PRETRAINED"):
        drop_from_cache(folder)
        overrides += ["model=llama", f"model.pretrained={folder}", "tokenizer=hf"]
        overrides += [f"tokenizer.path={folder}", "callbacks.checkpoint=null"]
        return {"load": seconds_to_load(program, *overrides, f"run.dir={scratch}/run")}
    first = timed(program, *overrides, f"run.dir={scratch}/first")
    found = {"draw": first["load"], "save": first["save"]}
    if os.environ.get("RELOAD") == "0":
        return found
    drop_from_cache(scratch)
    child = [f"run.parent={scratch}/first", "train.steps=2"]
    with tempfile.TemporaryDirectory(dir=os.environ.get("SPARE")) as spare:
        child += ["callbacks.checkpoint=null", f"run.dir={spare}/child"]
        second = timed(program, *overrides, *child)
    return found | {"reload": second["load"]}


def main(words):
    cut = words.index("--") if "--" in words else len(words)
    times = [(program, collections.defaultdict(list)) for program in words[:cut]]
    for _ in range(ROUNDS):
        for program, kinds in times:
            with tempfile.TemporaryDirectory() as scratch:
                found = one_turn(program, words[cut + 1 :], scratch)
            print(program, {kind: round(seconds, 1) for kind, seconds in found.items()}, flush=True)
            for kind, seconds in found.items():
                kinds[kind].append(seconds)
    for program, kinds in times:
        medians = (f"{kind} {statistics.median(each):.1f} s" for kind, each in kinds.items())
        print(f"{program}: {', '.join(medians)}")


if __name__ == "__main__":
    main(sys.argv[1:])
