"""Kills a mirrored run, wipes its disk each time, and compares it with an uninterrupted one.

    python tests/benchmarks/remote_soak.py [--kills 20] [--ranks 2] [--seed 0]

The run has dropout and saves every second step, to a real S3 server on loopback. Each SIGKILL hits
all its processes: between uploads, during a fetch, or once a checkpoint is half uploaded. Then the
run folder and the cache are deleted, and the same command is given again.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import forked
import seaweed
from faulty import fault
from resuming import TWO, Subject


def soak(home, server, url, kills, seed, ranks, say=lambda _: None):
    """Raises unless each start resumes from the newest whole upload, and all ends bit-identical."""
    chance, counts = random.Random(seed), collections.Counter()
    steps, disk = 12 * kills + 8, home / "container"
    settings = [*(TWO if ranks == 2 else ()), f"train.steps={steps}", "train.eval_every=25"]
    run, reference = Subject(disk / "run"), Subject(home / "whole" / "run")
    reference.train(*settings)
    settings += [f"run.remote={url}", f"run.cache={disk}/cache", "callbacks.checkpoint.every=2"]

    def newest():
        return max(server.steps(url), default=0)

    def half_uploaded():
        return max(server.steps(url, file=".+"), default=0) > newest()

    for kill in range(kills):
        before, torn_before = newest(), half_uploaded()
        moment = chance.choices(["upload", "step", "fetch"], [45, 40, 15 if before else 0])[0]
        moment = "upload" if kill == 0 else moment
        # The pause keeps the run from finishing, however late a busy machine makes a kill.
        # It comes before its own step's save.
        pause = 12 * (kill + 1)
        with run.start(*settings, *fault("pause", pause)) as command:
            if moment == "fetch":
                command.until(lambda: any(run.path.glob(".fetching/*")) or run.exists(), poll=0.002)
            else:
                command.until((disk / "pid-0").exists)
                if moment == "step" or torn_before:
                    command.until(lambda since=before: newest() > since, poll=0.1)
                if moment == "upload":
                    # Every upload may fall between two looks. Then the kill follows the last one.
                    command.until(lambda last=pause - 2: half_uploaded() or newest() == last)
                else:
                    time.sleep(chance.random() * 0.2)
            children = command.children()
            command.signal_all(signal.SIGKILL)
            command.wait()
            forked.until(lambda ranks=children: all(map(forked.is_gone, ranks)), "the ranks to end")
        server.settle()
        if moment == "fetch":
            when = "during a fetch" if (run.path / ".fetching").exists() else "just after a fetch"
        else:
            assert run.manifest()["attempts"][-1]["step"] == before, command.output
            when = "during an upload" if half_uploaded() else "between uploads"
        assert newest() >= before
        counts[when] += 1
        say(f"{kill + 1}: from step {before} to {newest()}, killed {when}")
        shutil.rmtree(disk)

    before = newest()
    run.train(*settings)
    assert run.manifest()["attempts"][-1]["step"] == before
    run.assert_identical_to(reference)
    shutil.rmtree(disk)
    server.files.get(url.removeprefix("s3://"), str(run.path), recursive=True)
    run.assert_identical_to(reference)
    assert [entry.name[:5] for entry in run.checkpoints.path.iterdir()] == ["step-"] * 2
    assert len(run.metrics_file.read_text().splitlines()) == steps + 1
    return {"kills": kills, "steps": steps, "last resumed from": before, **counts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    if not seaweed.is_installed():
        sys.exit(f"This {seaweed.MISSING}.")
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-soak-")))
        s3 = stack.enter_context(seaweed.Server(scratch / "s3"))
        os.environ.update(s3.environment, TREADLE_CACHE=f"{scratch}/cache", OMP_NUM_THREADS="1")
        report = soak(scratch, s3, "s3://runs/soak", **options, say=print)
    print(json.dumps(report, indent=1))
    print("Every start resumed, and the remote's metrics and final weights are bit-identical.")
