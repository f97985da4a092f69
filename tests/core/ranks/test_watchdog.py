"""Hangs end with every rank's stack, and slow work isn't taken for one."""

import gc
import os
import queue
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import forked
from faulty import fault
from resuming import TWO, Subject, uninterrupted
from treadle.ranks import flight_recorder
from treadle.ranks.watchdog import Watchdog

TIMEOUT = 4
WATCHED = f"train.timeout={TIMEOUT}"


@pytest.fixture
def run(tmp_path):
    return Subject(tmp_path / "run")


def stacks(output):
    """By rank, in the order printed."""
    parts = output.replace("error: rank ", "rank ").split("\nrank ")[1:]
    return {int(part[0]): part for part in parts}


@pytest.mark.parametrize("action", ["sleep_for_ever", "keep_the_gil"])
def test_a_hang_ends_with_every_stack_and_the_stuck_rank_last(run, action):
    command = run.train("launcher.devices=3", WATCHED, *fault(action, 2, rank=1), expect=1)
    found = stacks(command.output)
    assert sorted(found) == [0, 1, 2]
    assert list(found)[-1] == 1
    assert action in found[1]
    assert "distributed_c10d.py" in found[0] and "distributed_c10d.py" in found[2]
    assert "train.timeout" in command.last_line
    assert not any(psutil.pid_exists(run.pid(rank)) for rank in range(3))


def test_a_lone_rank_that_keeps_the_gil_is_ended(run):
    assert "keep_the_gil" in run.train(WATCHED, *fault("keep_the_gil", 2), expect=1).output


def test_a_stuck_collective_is_no_slow_work_and_a_restart_gets_past_it(run):
    stuck = fault("wait_in_a_collective", 2, times=1)
    command = run.train(*TWO, WATCHED, *stuck, "launcher.restarts=1")
    assert "wait_in_a_collective" in stacks(command.output)[0]
    run.assert_identical_to(uninterrupted(*TWO))


def test_compiling_saving_and_sampling_on_one_rank_trip_nothing(run):
    slow = fault("dawdle", 2, rank=1, seconds=1.5 * TIMEOUT)
    sampling = ["+callbacks.samples=samples", "callbacks.samples.max_tokens=8"]
    began = time.monotonic()
    run.train(*TWO, WATCHED, *slow, *sampling)
    assert time.monotonic() - began > 3 * 1.5 * TIMEOUT
    assert run.state() == "done"


def test_a_suspended_run_goes_on(run):
    with run.start(*TWO, WATCHED, *fault("suspend_all", 2)) as command:
        command.until(run.has_struck)
        command.until(lambda: psutil.Process(run.pid(0)).status() == psutil.STATUS_STOPPED)
        time.sleep(TIMEOUT + 2)
        os.killpg(command.pid, signal.SIGCONT)
        assert command.wait() == 0, command.output
    assert not list(run.logs.glob("*.error"))


def first_hang(watchdog_of):
    """What a watchdog reports of a thread that stays in `unhurried`."""
    hangs = queue.SimpleQueue()
    watchdog = watchdog_of(lambda *hang: hangs.put(hang))
    watchdog.start()
    with watchdog.unhurried():
        return hangs.get(timeout=forked.PATIENCE)


def test_slow_work_has_a_limit():
    text, is_waiting = first_hang(lambda on_hang: Watchdog(0.1, 0.3, on_hang))
    assert "in first_hang" in text and "Slow work has gone on for 0.3 s" in text
    assert not is_waiting


def test_an_unfinished_nccl_collective_is_no_slow_work(monkeypatch):
    monkeypatch.setattr(flight_recorder, "unfinished", lambda: {"0": 41})
    text, is_waiting = first_hang(lambda on_hang: Watchdog(0.1, 10**6, on_hang))
    assert "No progress for 0.1 s" in text
    assert is_waiting


def test_looking_at_a_stack_does_not_keep_its_memory():
    def work():
        held = set()
        with ThreadPoolExecutor(1) as other:
            other.submit(watchdog._is_busy).result()
        return weakref.ref(held)

    watchdog = Watchdog(60, 600, print)
    gc.disable()
    try:
        assert work()() is None
        assert not gc.isenabled()
    finally:
        gc.enable()


COLLECTING_AT_EACH_POINT = """
import gc, threading
from treadle.ranks.watchdog import Watchdog

watchdog = Watchdog(60, 600, print)
for allocations in range(1, 30):
    gc.collect()
    garbage = [threading.local()]  # To free it takes the lock that a look at the stacks holds.
    garbage.append(garbage)
    del garbage
    gc.set_threshold(allocations)
    watchdog._is_busy()
print(gc.isenabled())
"""


def test_a_garbage_collection_during_a_look_at_the_stacks_freezes_nothing():
    command = [sys.executable, "-c", COLLECTING_AT_EACH_POINT]
    assert subprocess.check_output(command, timeout=forked.PATIENCE) == b"True\n"
