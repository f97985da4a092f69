"""The schedules against transformers' and against values worked out by hand."""

import pytest
import torch
from transformers import get_scheduler

from treadle import Config
from treadle_plugins.schedules import WSD, Constant, Cosine, Linear


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (Constant(warmup=10), "constant_with_warmup", {}),
        (Linear(warmup="10%", floor=0), "linear", {}),
        (Cosine(warmup=10), "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        (WSD(warmup=10), "warmup_stable_decay", {"num_decay_steps": 20, "decay_type": "linear"}),
    ],
)
def test_curves_match_transformers(ours, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (theirs,) = get_scheduler(name, optimizer, 10, 100, options).lr_lambdas
    steps = range(1, 101)
    assert [ours.factor(s, 100) for s in steps] == pytest.approx([theirs(s) for s in steps])


def test_gpt3_holds_its_floor_for_the_last_100_000_steps():
    factor = Config.resolve("gpt3_126m").build("schedule").factor
    got = [factor(step, 600_000) for step in (318, 636, 250_318, 500_000, 600_000)]
    assert got == pytest.approx([0.5, 1, 0.55, 0.1, 0.1])
    assert factor(499_999, 600_000) > 0.1


@pytest.mark.parametrize("kind", [Constant, Linear, Cosine, WSD])
@pytest.mark.parametrize("warmup", [0, 1, 5, "100%"])
def test_the_shortest_runs_have_rates_in_range(kind, warmup):
    assert all(0 <= kind(warmup=warmup).factor(s, n) <= 1 for n in (1, 2) for s in range(1, n + 1))
