"""Everyday stops: a dropped terminal, a closed pipe, a frozen rank and a deleted cache."""

import contextlib
import functools
import json
import os
import select
import signal

import pytest

import faulty
import forked
import surroundings
from faulty import fault
from resuming import TWO, Subject, uninterrupted
from treadle import RunFolder

LAYOUTS = pytest.mark.parametrize("layout", [(), TWO], ids=["one rank", "two ranks"])


@pytest.fixture
def run(tmp_path):
    return Subject(tmp_path / "run")


@contextlib.contextmanager
def terminal():
    """Gives a command's `before`, and the other end of its terminal."""
    ours, theirs = os.openpty()
    with os.fdopen(ours, "rb", buffering=0) as end, os.fdopen(theirs, "rb"):
        yield functools.partial(surroundings.in_a_terminal, os.ttyname(theirs)), end


@contextlib.contextmanager
def pipe(folder):
    """Gives a command's `before`, and the end of its output that `tee` or `head` would have."""
    os.mkfifo(path := folder / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as end:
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
    command = run.train(*layout, "train.timeout=5", *fault("freeze", 7, last), expect=1)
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


@LAYOUTS
def test_a_deleted_cache_is_prepared_again(run, tmp_path, layout):
    # More sources than a rank reads from at first, so that it must open some after the deletion.
    blend = ["data=blend", "train.eval_tokens=0", *layout]
    for number in range(12):
        rows = (json.dumps({"text": f"source {number} line {n} " * 4}) for n in range(40))
        (file := tmp_path / f"{number}.jsonl").write_text("\n".join(rows))
        blend += [f"+data.sources.s{number}=text", f"data.sources.s{number}.paths={file}"]
        blend += [f"+data.weights.s{number}={1 if number > 1 else 50}"]
    blend += [f"run.cache={tmp_path / 'cache'}", "train.steps=24"]
    whole = Subject(tmp_path / "whole" / "run")
    whole.train(*blend)

    command = run.train(*blend, *fault("delete_the_cache", 1), expect=1)
    assert "is missing" in command.last_line
    reached = run.metrics()[-1]["step"]
    assert (run.saved(), run.state()) == ([reached], "failed")

    again = fault("delete_the_cache", reached + 1, times=2)
    assert "Restarting (1 of 1)" in run.train(*blend, *again, "launcher.restarts=1").output
    run.assert_identical_to(whole)


def test_under_nohup_a_dropped_terminal_stops_nothing(run, tmp_path):
    with run.start(*fault("pause", 2), before=surroundings.under_nohup) as command:
        command.until(run.has_struck)
        command.signal_all(signal.SIGHUP)
        (tmp_path / "go").touch()
        assert command.wait() == 0, command.output


def test_a_sweep_saves_its_trials_at_each_stop(tmp_path):
    sweep = ["sweep", faulty.FILE, "optimizer.lr=3e-3,1e-3", "train.timeout=5", "--parallel=1"]
    note = tmp_path / "note"

    def statuses():
        return forked.find(tmp_path / "runs", "status.json")

    def start(action, step, before):
        note.write_text(f"{action} {step}")
        return forked.Command(*sweep, environment={"FAULT_NOTE": str(note)}, before=before)

    with terminal() as (before, end), start("await_a_signal", 3, before) as command:
        read_until(command, end, lambda: not note.exists())
        end.close()
        assert command.wait() == 128 + signal.SIGHUP
    [first] = [Subject(file.parent) for file in statuses()]
    assert (first.saved()[-1], first.state()) == (3, "stopped")

    with pipe(tmp_path) as (before, end), start("freeze", 7, before) as command:
        read_until(command, end, lambda: not note.exists())
        end.close()
        command.wait()
    assert (first.saved()[-1], first.state()) == (7, "stopped")
    assert sorted(RunFolder(file.parent).state() for file in statuses()) == ["done", "stopped"]

    first.train()
    first.assert_identical_to(uninterrupted())
