from types import SimpleNamespace

import pytest

import tiny
from treadle import Refused
from treadle.testing import run
from treadle_plugins.callbacks import EarlyStop

ON = "+callbacks.early_stop=early_stop"


def stops_at(values, **settings):
    """With a new callback for each step, as if the run were resumed every time."""
    state, reasons = None, []
    for step, value in enumerate(values):
        callback = EarlyStop(**settings)
        if state:
            callback.load_state_dict(state)
        ctx = SimpleNamespace(step=step, steps=99, is_main=True, metrics={"val/loss": value})
        ctx.request_stop = reasons.append
        callback.on_log(ctx)
        callback.on_log(ctx)  # A step's row may be written twice.
        if reasons:
            return step
        state = callback.state_dict()
    return None


@pytest.mark.parametrize(
    ("values", "settings", "step"),
    [
        ([5, 4, 4, 3, 3.5, 3, 2], {"patience": 2}, 5),
        ([5, 4.9, 4.8, 4.7], {"patience": 2, "min_delta": 0.25}, 2),
        ([1, 2, 3, 2], {"patience": 1, "mode": "max"}, 3),
        ([5, 4, 3, 2], {"target": 3}, 2),
        ([5, 4, 3, 2], {"patience": 1}, None),
    ],
)
def test_when_it_stops(values, settings, step):
    assert stops_at(values, **settings) == step


def test_a_run_that_it_stops_is_complete():
    folder = run(tiny.FILE, [ON, "train.eval_every=1", "callbacks.early_stop.min_delta=10"])
    assert (folder.state(), folder.status()["step"]) == ("done", 3)
    assert folder.checkpoints.select("last").step == 3


def test_an_unknown_metric_is_refused():
    with pytest.raises(Refused, match="Did you mean 'val/loss'"):
        run(tiny.FILE, [ON, "callbacks.early_stop.metric=val_loss"])
