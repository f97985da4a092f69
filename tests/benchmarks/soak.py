"""Kills a two-rank run with SIGKILL at random moments, and compares it with an uninterrupted one.

    python tests/benchmarks/soak.py [--kills 100] [--fresh 5] [--seed 0]

The run has dropout, shards its state with `fsdp2`, and saves every second step. Each kill hits the
launcher, one rank or all of them: during start-up, within a random step, or once a save has begun.
Most attempts are forked from a process that has imported torch; `--fresh` of them are executed.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import psutil

import forked
from faulty import fault
from resuming import TWO, Subject


def soak(home, kills, fresh, seed, width=64, say=lambda _: None):
    """Raises unless every restart resumes and the run ends bit-identical. Returns counts."""
    chance, counts = random.Random(seed), collections.Counter()
    steps = 2 * kills + 20
    settings = [*TWO, f"train.steps={steps}", f"model.width={width}", "train.eval_every=25"]
    run, reference = Subject(home / "killed" / "run"), Subject(home / "whole" / "run")
    with reference.start(*settings) as command:
        began = time.monotonic()
        command.until(reference.metrics_file.exists)
        start_up = time.monotonic() - began
        _let_finish(reference, command)
    step_time = (time.monotonic() - began - start_up) / steps

    saving = [*settings, "callbacks.checkpoint.every=2"]
    executed = set(chance.sample(range(kills), fresh))
    for kill in range(kills):
        newest, attempts = max(run.saved(), default=0), len(_attempts(run))
        stale = _unfinished(run)
        moment = chance.choices(["start-up", "step", "save"], [15, 45, 40])[0]
        victim, saves = chance.choice(["launcher", "rank", "all"]), chance.choice([0, 1, 1, 2])
        span = {"start-up": start_up, "step": 2 * step_time, "save": step_time / 2}[moment]
        (run.path.parent / "pid-0").unlink(missing_ok=True)

        # The pause keeps the run from finishing, however late a busy machine makes a kill.
        with run.start(*saving, *fault("pause", steps - 1), fresh=kill in executed) as command:
            if moment != "start-up":
                _let_train(run, command, newest + 2 * saves, into_a_save=moment == "save")
            time.sleep(chance.random() * span)
            victim = _kill(command, victim, chance.random())
        assert command.poll() in (1, -signal.SIGKILL), command.output

        for checkpoint in run.checkpoints.list():
            checkpoint.verify()
        assert max(run.saved(), default=0) >= newest
        resumed = [attempt["step"] for attempt in _attempts(run)[attempts:]]
        assert resumed in ([], [newest]), command.output
        when = "before training" if not resumed else "between saves"
        when = "during a save" if _unfinished(run) - stale else when
        when = "at the last step" if run.has_struck() else when
        counts.update([when, f"of {victim}", "executed" if kill in executed else "forked"])
        say(f"{kill + 1}: from step {newest}, killed {victim} {when}")

    newest = max(run.saved(), default=0)
    with run.start(*saving) as command:
        _let_finish(run, command)
    assert _attempts(run)[-1]["step"] == newest
    run.assert_identical_to(reference)
    assert [entry.name[:5] for entry in run.checkpoints.path.iterdir()] == ["step-"] * 2
    return {"kills": kills, "steps": steps, "last resumed from": newest, **dict(counts)}


def _let_train(run, command, saved, into_a_save):
    """Until step `saved` has a checkpoint and, if so asked, another is being written."""
    command.until((run.path.parent / "pid-0").exists, poll=0.02)
    command.until(lambda: max(run.saved(), default=0) >= saved or run.has_struck(), poll=0.01)
    if into_a_save:
        command.until(lambda: _unfinished(run) or run.has_struck(), poll=0.005)


def _let_finish(run, command):
    """However long that takes, as long as it keeps recording steps."""

    def size():
        return run.metrics_file.stat().st_size if run.metrics_file.exists() else 0

    while command.poll() is None:
        before = size()
        forked.until(lambda: size() != before or command.poll() is not None, poll=0.1)  # noqa: B023
    assert command.poll() == 0, command.output


def _kill(command, victim, which):
    """Returns who was hit, once no process of the command is left."""
    ranks = [child for child in command.children() if _is_rank(child, command)]
    if victim == "rank" and len(ranks) == 2:
        ranks[int(which * 2)].kill()
    elif victim == "launcher":
        os.kill(command.pid, signal.SIGKILL)
    else:
        victim = "all"
        command.signal_all(signal.SIGKILL)
    command.wait()
    forked.until(lambda: all(map(forked.is_gone, ranks)), "the ranks to end")
    return victim


def _is_rank(process, command):
    with contextlib.suppress(psutil.Error):
        line = process.cmdline()
        return "treadle.stage" in line or line == psutil.Process(command.pid).cmdline()


def _attempts(run):
    return run.manifest().get("attempts", [])


def _unfinished(run):
    return set(run.checkpoints.path.glob(".unfinished-*"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--fresh", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="treadle-soak-") as scratch:
        os.environ.update(TREADLE_CACHE=f"{scratch}/cache", OMP_NUM_THREADS="1")
        report = soak(Path(scratch), **vars(options), say=lambda line: print(line, file=sys.stderr))
    print(json.dumps(report, indent=1))
    print("Every restart resumed, and the metrics and final weights are bit-identical.")
