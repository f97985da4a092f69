import os
import sys

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
# Importing readline sets this for child processes, such as the workers, and tables then wrap.
os.environ.pop("COLUMNS", None)


@pytest.fixture(scope="session", autouse=True)
def _cache(tmp_path_factory):
    os.environ["TREADLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TREADLE_RUNS"] = str(tmp_path_factory.mktemp("runs"))


@pytest.fixture(autouse=True)
def _seeded():
    """What a test draws must not depend on the tests that its worker ran before."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_runs(tmp_path, monkeypatch, request):
    """Each test has its own run root."""
    monkeypatch.setenv("TREADLE_RUNS", str(tmp_path / "runs"))
    if request.node.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
