"""Times `treadle runs` and `treadle report` on a run whose metrics.jsonl has a million rows.

    python tests/benchmarks/long_run.py RUN

RUN is any run folder. It is copied, and the copy is given the rows: once with a validation every
1,000 steps, and once with none, for which the lowest of all the training losses must be found.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROWS = 1_000_000


def write_rows(file, validates):
    chance = random.Random(0)
    others = [
        f'"train/grad_norm": {chance.lognormvariate(0, 0.3)}, "train/lr": {chance.random() / 1e4}, '
        f'"perf/tokens_per_s": {chance.gauss(5e5, 1e4)}, "perf/mfu": {chance.gauss(0.5, 0.01)}'
        for _ in range(1009)
    ]
    with file.open("w") as sink:
        for step in range(1, ROWS + 1):
            loss = 2 + 9 / step**0.2
            row = f'"step": {step}, "train/loss": {loss + chance.random() / 5}, '
            row += f'"train/tokens": {step * 2**19}, {others[step % len(others)]}'
            if validates and step % 1000 == 0:
                row += f', "val/loss": {loss}, "val/bits_per_byte": {loss / 3}'
            sink.write(f"{{{row}}}\n")


def measure(*arguments):
    command = [sys.executable, "-m", "treadle", *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    seconds = usage.ru_utime + usage.ru_stime
    print(f"  {arguments[0]:<7}{seconds:6.2f} CPU-s {usage.ru_maxrss / 1000:5.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run = shutil.copytree(sys.argv[1], Path(scratch, "run"))
        for validates in (False, True):
            write_rows(file := run / "metrics.jsonl", validates)
            print(f"{file.stat().st_size / 1e6:.0f} MB, validation: {validates}")
            measure("runs", run)
        measure("report", run, "-o", Path(scratch, "report.html"))
