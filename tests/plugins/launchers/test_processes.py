"""A rank that dies takes the others with it, and its error is the last word."""

import os
import signal
import sys

import psutil
import pytest

import forked
from faulty import fault
from resuming import TWO, Subject, uninterrupted
from treadle_plugins.launchers import processes


@pytest.fixture
def run(tmp_path):
    return Subject(tmp_path / "run")


@pytest.mark.parametrize(
    ("action", "rank", "words"),
    [
        ("throw", 2, ["error: rank 2: Traceback", "ValueError: the first real error"]),
        ("throw", 0, ["error: rank 0: Traceback", "ValueError: the first real error"]),
        ("quit", 1, ["error: rank 1: Traceback", "SystemExit: 0"]),
        ("vanish", 1, ["error: rank 1 exited with status 3"]),
        ("SIGKILL", 1, ["error: rank 1 was killed by SIGKILL"]),
        ("SIGSEGV", 0, ["error: rank 0 was killed by SIGSEGV"]),
    ],
)
def test_the_cause_is_printed_last_with_its_rank(run, action, rank, words):
    command = run.train("launcher.devices=3", *fault(action, 1, rank), expect=1)
    assert words[0] in command.output
    assert words[-1] in command.last_line
    assert "by peer" not in command.output
    assert not any(psutil.pid_exists(run.pid(rank)) for rank in range(3))
    assert run.state() == "failed"
    if action == "SIGSEGV":
        assert "in on_step_end" in run.log(rank).read_text()


def test_ranks_that_do_not_notice_a_death_are_ended(monkeypatch):
    """As on GPUs, where a collective waits for a dead peer."""
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0.2)
    script = "import os, time; os.environ['RANK'] == '1' and os._exit(1); time.sleep(10**6)"
    before = set(psutil.Process().children())
    outcome = processes.run_ranks([sys.executable, "-S", "-c", script], 3, {})
    assert (outcome.status, outcome.exits, outcome.crashed) == (1, [(1, 1)], True)
    assert set(psutil.Process().children()) <= before


def test_no_rank_outlives_a_killed_launcher(run):
    with run.start(*TWO, *fault("keep_the_gil", 1, rank=1)) as command:
        command.until(run.has_struck)
        ranks = command.children()
        os.kill(command.pid, signal.SIGKILL)
        assert len(ranks) == 2
        forked.until(lambda: all(map(forked.is_gone, ranks)), "the ranks to end")


def test_restarts_resume_by_themselves(run):
    dying = fault("SIGKILL", 7, rank=1, times=2)
    command = run.train(*TWO, *dying, "launcher.restarts=2", "callbacks.checkpoint.every=3")
    assert command.output.count("Resuming from step 6") == 2
    run.assert_identical_to(uninterrupted(*TWO))


def test_restarts_run_out(run):
    command = run.train(*fault("throw", 1), "launcher.restarts=1", expect=1)
    assert len(list(run.path.parent.glob("struck-*"))) == 2
    assert "the first real error" in command.last_line


def test_a_crash_after_a_stop_was_asked_for_is_not_restarted(run):
    with run.start(*fault("pause", 1), "launcher.restarts=3") as command:
        command.until(run.has_struck)
        os.kill(command.pid, signal.SIGINT)
        command.until(lambda: "Saving, then stopping" in command.output)
        os.kill(run.pid(0), signal.SIGKILL)
        assert command.wait() == 1
    assert "Restarting" not in command.output
