"""What mirroring to a real S3 server on loopback costs a run.

    python tests/benchmarks/mirror_cost.py [--every 40] [--saves 2] [--rounds 1]

It trains one model with and without `run.remote`, in turns, and measures each run over the same
whole periods between saves. Tokens a second need an idle machine with a core to spare for the
server. The launcher's share of the CPU doesn't: it is what uploads would take from training if
they had to share its core.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import psutil

import forked
import seaweed
import tiny
from treadle import RunFolder

MODEL = ["model.layers=4", "model.width=192", "train.seq_len=128", "data.tokens=1000000"]
STEP_TOKENS = 8 * 128


def measure(folder, every, saves, *overrides):
    first, last = every // 2, every * saves + every // 2
    settings = [*MODEL, f"train.steps={last + 5}", "train.eval_tokens=0", *overrides]
    settings += [f"run.dir={folder.path}", f"callbacks.checkpoint.every={every}"]
    with forked.Command("train", tiny.FILE, *settings) as command:

        def sample(step):
            while (reached := len(folder.metrics())) < step:
                command.until(lambda known=reached: len(folder.metrics()) > known, poll=0.5)
            processes = (psutil.Process(command.pid), command.children()[-1])
            seconds = [sum(process.cpu_times()[:2]) for process in processes]
            return len(folder.metrics()), time.monotonic(), *seconds

        begin, end = sample(first), sample(last)
        steps, wall, launcher, rank = (b - a for a, b in zip(begin, end, strict=True))
        assert command.wait() == 0, command.output
    files = folder.checkpoints.select("last").manifest["files"].values()
    return {
        "checkpoint MB": round(sum(file["bytes"] for file in files) / 1e6, 1),
        "rank's CPU-seconds between saves": round(rank / steps * every, 1),
        "launcher's CPU-seconds between saves": round(launcher / steps * every, 2),
        "tokens/s": round(steps * STEP_TOKENS / wall),
        "tokens per CPU-second of the rank": round(steps * STEP_TOKENS / rank),
        "launcher's CPU, % of the rank's": round(100 * launcher / rank, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--every", type=int, default=40)
    parser.add_argument("--saves", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if not seaweed.is_installed():
        sys.exit(f"This {seaweed.MISSING}.")
    with (
        tempfile.TemporaryDirectory(prefix="treadle-mirror-") as scratch,
        seaweed.Server(Path(scratch, "s3")) as server,
    ):
        os.environ.update(server.environment, TREADLE_CACHE=f"{scratch}/cache", OMP_NUM_THREADS="1")
        for turn in range(options.rounds):
            for name, more in (("mirrored", [f"run.remote=s3://runs/{turn}"]), ("plain", [])):
                folder = RunFolder(Path(scratch, f"{name}-{turn}"))
                print(
                    name,
                    json.dumps(measure(folder, options.every, options.saves, *more)),
                    flush=True,
                )
