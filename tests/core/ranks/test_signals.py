"""Stopping signals, whenever they come and whoever gets them."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import forked
from faulty import fault
from resuming import TWO, Subject, uninterrupted

STOPPING = [signal.SIGHUP, signal.SIGINT, signal.SIGTERM]


@pytest.fixture
def run(tmp_path):
    return Subject(tmp_path / "run")


def test_any_signal_on_any_one_rank_saves_all_at_that_step(run):
    cases = [(signal.SIGHUP, 0), (signal.SIGINT, 1), (signal.SIGTERM, 0), (signal.SIGUSR1, 1)]
    cases += [(signal.SIGUSR2, 0), (signal.SIGXCPU, 1)]
    for step, (number, rank) in enumerate(cases, 3):
        # A stop is no crash, so it isn't restarted.
        overrides = [*TWO, "launcher.restarts=2", *fault(number.name, step, rank)]
        command = run.train(*overrides, expect=128 + number)
        assert f"Stopped by {number.name} at step {step}" in command.output
        assert (run.saved()[-1], run.state()) == (step, "stopped")
        files = run.checkpoints.select("last").manifest["files"]
        assert {"model-00000.safetensors", "model-00001.safetensors"} <= files.keys()
    run.train(*TWO)
    run.assert_identical_to(uninterrupted(*TWO))


def test_the_launcher_passes_a_signal_on(run):
    with run.start(*TWO, "train.steps=100000") as command:
        command.until(lambda: len(run.metrics()) > 2)
        os.kill(command.pid, signal.SIGUSR1)
        assert command.wait() == 128 + signal.SIGUSR1
    assert run.saved() == [run.metrics()[-1]["step"]]


def test_ctrl_c_and_sigkill_of_a_fresh_command_lose_nothing(run):
    saving = ["callbacks.checkpoint.every=3"]
    with run.start(*saving, *fault("pause", 4), fresh=True) as command:
        command.until(run.has_struck)
        command.signal_all(signal.SIGINT)
        (run.path.parent / "go").touch()
        assert command.wait() == 130
    assert "Traceback" not in command.output
    assert run.saved()[-1] == 4
    (run.path.parent / "go").unlink()

    with run.start(*saving, *fault("pause", 8), fresh=True) as command:
        command.until(lambda: len(list(run.path.parent.glob("struck-*"))) == 2)
        rank = psutil.Process(run.pid(0))
        os.kill(command.pid, signal.SIGKILL)
        forked.until(lambda: forked.is_gone(rank), "the rank to follow its launcher")
    assert run.state() == "failed"
    assert "Resuming from step 6" in run.train().output
    run.assert_identical_to(uninterrupted())

    before = run.contents()
    assert "already finished" in run.train().output
    assert run.contents() == before


def test_a_second_ctrl_c_stops_at_once(run):
    with run.start(*TWO, *fault("pause", 2, rank=1)) as command:
        command.until(run.has_struck)
        ranks = command.children()
        command.signal_all(signal.SIGINT)
        command.until(lambda: "Press Ctrl-C again" in command.output)
        time.sleep(1.1)  # Any sooner counts as the same keypress.
        command.signal_all(signal.SIGINT)
        assert command.wait() == 130
    assert all(map(forked.is_gone, ranks))


def test_a_signal_before_a_fresh_rank_has_a_handler_ends_cleanly(run, tmp_path):
    early = "import os, signal; 'RANK' in os.environ and os.kill(os.getpid(), signal.SIGUSR1)"
    (tmp_path / "sitecustomize.py").write_text(early)
    environment = {"PYTHONPATH": str(tmp_path)}
    command = run.train(fresh=True, environment=environment, expect=128 + signal.SIGUSR1)
    assert "Stopped by SIGUSR1 at step 0" in command.output
    assert "Traceback" not in command.output
    run.train()
    run.assert_identical_to(uninterrupted())


SLOW_RECIPE = """
import pathlib, time
from dataclasses import dataclass
from treadle import Recipe, conf
from treadle_plugins.datasets import Synthetic

@dataclass(kw_only=True)
class Slow(Synthetic):
    def prepare(self, codec, workspace):
        pathlib.Path(__file__).with_name("preparing").touch()
        while True:
            time.sleep(0.05)

recipe = Recipe(data=conf(Slow)(), tokenizer="bytes")
"""


@pytest.mark.parametrize("number", STOPPING)
def test_a_signal_during_prepare_ends_cleanly(tmp_path, number):
    (tmp_path / "slow.py").write_text(SLOW_RECIPE)
    small = ["model.layers=1", "model.width=32", "train.seq_len=16"]
    with forked.Command("train", tmp_path / "slow.py", *small) as command:
        command.until((tmp_path / "preparing").exists)
        command.signal_all(number)
        assert command.wait() == 128 + number
    assert command.last_line.startswith(f"Stopped by {number.name}.")
    assert "Traceback" not in command.output
    assert not (tmp_path / "runs").exists()


STUBBORN = """
import signal, time
from treadle.ranks import signals
signals._UNWIND_SECONDS = 0.1
with signals.interrupting():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        time.sleep(10**6)
"""


def test_code_that_swallows_the_interruption_is_ended_all_the_same():
    ended = subprocess.run([sys.executable, "-c", STUBBORN], capture_output=True, check=False)
    assert ended.returncode == 143
    assert ended.stderr.startswith(b"Stopped by SIGTERM")
