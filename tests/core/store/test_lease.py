"""One writer for a run folder: live, dead and frozen holders, on this machine and on another."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import forked
from faulty import fault
from resuming import TWO, Subject, uninterrupted
from treadle import Refused
from treadle.store import lease, rows

IMPATIENT = {"TREADLE_LEASE_SECONDS": "0.5"}
HOLDER = """
import pathlib, socket, sys
from treadle import Refused
from treadle.store import lease
lease._machine = lambda: "another machine"
socket.gethostname = lambda: "node-7"
print("ready", flush=True)
sys.stdin.readline()
try:
    with lease.hold(pathlib.Path(sys.argv[1])):
        print("held", flush=True)
        sys.stdin.readline()
except Refused:
    print("refused", flush=True)
"""


@pytest.fixture
def run(tmp_path):
    return Subject(tmp_path / "run")


@pytest.fixture
def elsewhere(tmp_path):
    """Starts processes that try for the lease at one moment, as if from another machine."""
    started = []

    def start(count):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        command = [sys.executable, "-c", HOLDER, tmp_path]
        started.extend(subprocess.Popen(command, **pipes) for _ in range(count))
        assert [process.stdout.readline() for process in started] == ["ready\n"] * count
        for process in started:
            process.stdin.write("\n")
        return started, sorted(process.stdout.readline().strip() for process in started)

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_a_second_process_is_refused_and_disturbs_nothing(run):
    with run.start(*fault("pause", 5)) as first:
        first.until(run.has_struck)
        assert f"in use by process {first.pid}" in run.train(expect=2).last_line
        (run.path.parent / "go").touch()
        assert first.wait() == 0
    run.assert_identical_to(uninterrupted())


def test_a_dead_holder_on_this_machine_causes_no_wait(run):
    with run.start(*fault("pause", 2)) as first:
        first.until(run.has_struck)
    output = run.train().output
    assert "Waiting" not in output and "starts again from step 0" in output
    run.assert_identical_to(uninterrupted())


@pytest.mark.parametrize("action", ["pause", "hold_the_save"])
def test_a_frozen_holder_that_wakes_after_being_replaced_writes_nothing(run, action):
    settings = [*TWO, "callbacks.checkpoint.every=2", "launcher.restarts=1"]
    with run.start(*settings, *fault(action, 5)) as frozen:
        last = 4 if action == "pause" else 8
        frozen.until(lambda: run.has_struck() and run.metrics()[-1]["step"] >= last)
        frozen.signal_all(signal.SIGSTOP)
        everyone = [psutil.Process(frozen.pid), *frozen.children()]
        forked.until(lambda: all(p.status() == psutil.STATUS_STOPPED for p in everyone))
        assert run.train(*settings, environment=IMPATIENT).output.count("Waiting up to") == 1
        before = run.contents()
        (run.path.parent / "go").touch()
        frozen.signal_all(signal.SIGCONT)
        assert frozen.wait() == 1
    assert "has taken over" in frozen.last_line
    assert run.contents() == before
    run.assert_identical_to(uninterrupted(*TWO))


def test_of_several_that_start_at_once_one_holds(elsewhere):
    assert elsewhere(3)[1] == ["held", "refused", "refused"]


def test_a_holder_elsewhere_is_judged_by_its_heartbeat(elsewhere, tmp_path, monkeypatch):
    (holder,), _ = elsewhere(1)
    with pytest.raises(Refused, match=f"process {holder.pid} on node-7"), lease.hold(tmp_path):
        pass
    old = lease.Lease.newest(tmp_path)
    holder.kill()
    holder.wait()
    os.utime(old.file, (time.time() + 3600,) * 2)  # Its clock was an hour ahead.
    monkeypatch.setenv("TREADLE_LEASE_SECONDS", "0.5")
    with lease.hold(tmp_path) as new:
        assert old.is_replaced() and not new.is_replaced()


def test_a_holder_whose_folder_was_deleted_leaves_the_new_one_alone(tmp_path):
    with lease.hold(tmp_path / "run") as old:
        shutil.rmtree(tmp_path / "run")
        with lease.hold(tmp_path / "run") as new:
            assert old.is_replaced() and not new.is_replaced()


def test_a_row_from_a_writer_frozen_after_its_check_is_lost(tmp_path):
    file = tmp_path / "metrics.jsonl"
    rows.append(file, {"step": 1})
    rows.append(file, {"step": 2}, guard=lambda: rows.rewind(file, 1))
    assert rows.read(file) == [{"step": 1}]
