"""Everyday stops: a dropped terminal, a closed pipe, a frozen rank and a deleted cache."""

import contextlib
import functools
import os
import select
import signal

import pytest

import faulty
import forked
import surroundings
from faulty import fault
from resuming import TWO, Subject, uninterrupted

LAYOUTS = pytest.mark.parametrize("layout", [(), TWO], ids=["one rank", "two ranks"])


@pytest.fixture
def run(tmp_path):
    return Subject(tmp_path / "run")


@contextlib.contextmanager
def terminal():
    """Gives a command's `before`, and the other end of its terminal."""
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as end, open(theirs, "rb"):
        yield functools.partial(surroundings.in_a_terminal, os.ttyname(theirs)), end


@contextlib.contextmanager
def pipe(folder):
    """Gives a command's `before`, and the end of its output that `tee` or `head` would have."""
    os.mkfifo(path := folder / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as end:
        yield functools.partial(surroundings.printing_to, str(path)), end
    path.unlink()


def read_until(command, end, condition):
    def reached():
        if select.select([end], [], [], 0)[0]:
            end.read(1 << 16)
        return condition()

    command.until(reached)


def awaiting_a_signal(run, step):
    for note in run.path.parent.glob("struck-*"):
        note.unlink()
    return fault("await_a_signal", step)


@LAYOUTS
def test_each_stop_saves_its_step_and_the_run_resumes_to_the_bit(run, tmp_path, layout):
    def assert_saved(step, state, words):
        assert (run.saved()[-1], run.state()) == (step, state)
        assert words in run.status()["message"]

    with (
        terminal() as (before, end),
        run.start(*layout, *awaiting_a_signal(run, 3), before=before) as command,
    ):
        read_until(command, end, run.has_struck)
        end.close()
        assert command.wait() == 128 + signal.SIGHUP
    assert_saved(3, "stopped", "Stopped by SIGHUP at step 3")

    with (
        pipe(tmp_path) as (before, end),
        run.start(*layout, *awaiting_a_signal(run, 5), before=before) as command,
    ):
        read_until(command, end, run.has_struck)
        end.close()  # Ctrl-C ends `tee` first.
        command.signal_all(signal.SIGINT)
        assert command.wait() == 128 + signal.SIGINT
    assert_saved(5, "stopped", "Stopped by SIGINT at step 5")

    last = len(layout) // 2
    command = run.train(*layout, "train.timeout=5", *fault("SIGSTOP", 7, last), expect=1)
    assert f"rank {last} is frozen" in command.last_line
    assert_saved(7, "failed", "is frozen")

    # As under `| head`: the reader leaves, and training goes on.
    for note in tmp_path.glob("struck-*"):
        note.unlink()
    with (
        pipe(tmp_path) as (before, end),
        run.start(*layout, *fault("pause", 8), before=before) as command,
    ):
        read_until(command, end, run.has_struck)
        end.close()
        (tmp_path / "go").touch()
        assert command.wait() == 0
    run.assert_identical_to(uninterrupted(*layout))


def test_under_nohup_a_dropped_terminal_stops_nothing(run, tmp_path):
    with run.start(*fault("pause", 2), before=surroundings.under_nohup) as command:
        command.until(run.has_struck)
        command.signal_all(signal.SIGHUP)
        (tmp_path / "go").touch()
        assert command.wait() == 0, command.output


def test_a_sweep_saves_its_trials_at_each_stop(tmp_path):
    # One trial trains in the process that the sweep forks. The next stop comes two steps later.
    sweep = ["sweep", faulty.FILE, "optimizer.lr=3e-3,1e-3", "train.timeout=5", "--parallel=1"]
    sweep += ["callbacks.fault.action=stop_by_note", "callbacks.fault.step=null"]
    note = tmp_path / "note"

    def trial():
        [status] = (tmp_path / "runs").rglob("status.json")
        return Subject(status.parent)

    def start(action, step, before=None):
        note.write_text(f"{action} {step}")
        return forked.Command(*sweep, environment={"FAULT_NOTE": str(note)}, before=before)

    with terminal() as (before, end), start("await_a_signal", 3, before) as command:
        read_until(command, end, lambda: not note.exists())
        end.close()
        assert command.wait() == 128 + signal.SIGHUP
    first = trial()
    assert (first.saved()[-1], first.state()) == (3, "stopped")

    with pipe(tmp_path) as (before, end), start("await_a_signal", 5, before) as command:
        read_until(command, end, lambda: not note.exists())
        end.close()
        command.signal_all(signal.SIGINT)
        assert command.wait() == 128 + signal.SIGINT
    assert (first.saved()[-1], first.state()) == (5, "stopped")

    with start("SIGSTOP", 7) as command:
        command.wait()
    assert "frozen" in command.output
    assert first.saved()[-1] == 7

    forked.finish(*sweep, environment={"FAULT_NOTE": str(note)})
    first.assert_identical_to(uninterrupted())
