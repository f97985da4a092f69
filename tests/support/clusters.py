"""For tests that need the Slurm cluster of local_slurm.sh."""

import os
import subprocess
import time

import pytest


def _answers():
    # The variable keeps test jobs off a real cluster that happens to be within reach.
    if not os.environ.get("TREADLE_TEST_SLURM"):
        return False
    try:
        return subprocess.run(["sinfo"], capture_output=True, timeout=30).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


needs_slurm = pytest.mark.skipif(
    not _answers(), reason="no Slurm: tests/support/local_slurm.sh start DIR && . DIR/env.sh"
)


def until(condition, seconds=300):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.2)
    return value
