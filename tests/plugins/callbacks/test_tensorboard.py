import pytest

import tiny
from commands_here import treadle
from treadle.testing import run


def test_tensorboard_reads_each_metric_once_even_after_a_sync(monkeypatch):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    folder = run(tiny.FILE, ["+callbacks.tensorboard=tensorboard"])
    expected = [(r["step"], pytest.approx(r["train/loss"])) for r in folder.metrics()[1:]]
    for _ in range(2):
        events = reading.EventAccumulator(str(folder.path / "tensorboard")).Reload()
        assert [(event.step, event.value) for event in events.Scalars("train/loss")] == expected
        assert "config/text_summary" in events.Tags()["tensors"]
        treadle("sync", folder.path, "~callbacks.wandb")
