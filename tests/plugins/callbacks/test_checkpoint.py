"""When checkpoints are saved, and which are kept."""

import pytest

from faulty import fault
from resuming import Subject, uninterrupted


@pytest.fixture
def run(tmp_path):
    return Subject(tmp_path / "run")


def settings(**values):
    return [f"callbacks.checkpoint.{name}={value}" for name, value in values.items()]


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ({"every": 5, "keep_last": "null"}, [5, 10, 12]),
        ({"every": 2, "keep_last": 3}, [8, 10, 12]),
        ({"every": 1, "keep_last": 0}, [12]),
        ({"minutes": 1e-9, "keep_last": "null"}, list(range(1, 13))),
    ],
)
def test_the_newest_are_kept_and_nothing_else_is_left(run, values, kept):
    run.train(*settings(**values))
    assert run.saved() == kept
    assert len(list(run.checkpoints.path.iterdir())) == len(kept)


@pytest.mark.parametrize(("metric", "mode"), [("train/grad_norm", "min"), ("val/loss", "max")])
def test_the_best_are_kept_across_a_resume(run, metric, mode):
    best = settings(keep_last=1, keep_best=2, metric=metric, mode=mode, best_weights_only="true")
    run.stop_at(7, *best)
    run.train(*best)
    rows = [row for row in uninterrupted().metrics() if row["step"] and metric in row]
    rows.sort(key=lambda row: row[metric], reverse=mode == "max")
    assert run.saved() == sorted({rows[0]["step"], rows[1]["step"], 12})
    assert run.checkpoints.select("best", metric, mode).step == rows[0]["step"]
    *older, newest = run.checkpoints.list()
    assert older and not newest.weights_only
    for checkpoint in older:
        checkpoint.verify()
        names = sorted(file.name for file in checkpoint.path.iterdir())
        assert names == ["manifest.json", "model-00000.safetensors"]


def test_a_signal_saves_even_without_the_callback(run):
    run.train("~callbacks.checkpoint", *fault("SIGTERM", 3), expect=143)
    assert run.saved() == [3]


def test_an_unknown_metric_is_refused(run):
    output = run.train(*settings(keep_best=1, metric="val/los"), expect=2).output
    assert "callbacks.checkpoint.metric" in output and "Did you mean 'val/loss'?" in output
    assert not run.path.exists()
