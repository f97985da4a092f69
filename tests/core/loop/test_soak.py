"""A short, seeded version of tests/benchmarks/soak.py."""

import runpy
from pathlib import Path


def test_a_run_that_is_killed_at_random_ends_bit_identical(tmp_path):
    soak = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "soak.py"))["soak"]
    assert soak(tmp_path, kills=6, fresh=0, seed=1, width=32)["forked"] == 6
