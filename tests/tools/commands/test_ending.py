"""What `treadle train` suggests once a run has finished."""

import shlex

import tiny
from commands_here import treadle
from treadle import Config
from treadle.testing import run


def test_another_learning_rate_is_suggested_only_after_the_loss_went_up():
    run(tiny.FILE, [])
    assert "optimizer.lr" not in treadle("train", tiny.FILE).out
    run(tiny.FILE, ["optimizer.lr=1"])
    ending = treadle("train", tiny.FILE, "optimizer.lr=1").out
    _, command, recipe, *overrides = shlex.split(ending.splitlines()[-1])
    assert "went up" in ending and command == "train"
    assert Config.resolve(recipe, overrides).tree["optimizer"]["lr"] == 0.25
