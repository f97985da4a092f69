"""The default loss computes logits only for targets, where many tokens are none."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tiny
from treadle import Config, Example, Plan
from treadle.nn import Batch, Root


@pytest.mark.parametrize(("share", "rows"), [(0, 128), (0.3, 256), (1, 600)])
def test_only_targets_get_logits(share, rows):
    plan, rng = Plan.of(Config.resolve(tiny.FILE, [])), np.random.default_rng(0)
    network = plan.build_network().to_empty(device="cpu")
    network.tie()
    for parameter in network.parameters():
        parameter.data.normal_(0, 0.3)
    examples = [
        Example(tokens=ids[0], targets=ids[1], weights=(rng.random(300) < share) * rng.random(300))
        for ids in rng.integers(256, size=(2, 2, 300))
    ]
    batch, seen = Batch.of(examples), []
    network.before_head = lambda hidden: seen.append(hidden[..., 0].numel()) or hidden
    loss = Root(network, plan.objective, plan.vocab_size)(batch)[0]

    logits = network.head(network(batch).hidden)[..., : plan.vocab_size]
    losses = functional.cross_entropy(logits.transpose(1, 2), batch.targets, reduction="none")
    expected = (losses * batch.weights).sum()
    assert seen == [rows]
    torch.testing.assert_close(loss, expected)
    got, wanted = (torch.autograd.grad(each, [*network.parameters()]) for each in (loss, expected))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)
