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
def _own_runs(tmp_path, monkeypatch):
    """Each test has its own run root."""
    monkeypatch.setenv("TREADLE_RUNS", str(tmp_path / "runs"))


@pytest.fixture(autouse=True)
def _needs_a_gpu(request):
    if request.node.get_closest_marker("gpu") and not is_simulated(request):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def device(request):
    """Where a kernel's test runs. With this fixture, `make kernels` runs it without a GPU."""
    return "cpu" if is_simulated(request) else "cuda"


@pytest.fixture
def hopper():
    import torch

    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")


def is_simulated(request):
    return request.config.pluginmanager.has_plugin("simulated_gpu")
