"""The fused feed-forward layer against its plain twin in fp32."""

import pytest
import torch
from torch import nn

from treadle_plugins.models import gpt_ops


@pytest.mark.gpu
def test_fused_feed_forward(device="cuda", dtype=torch.bfloat16):
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Linear(192, 512), nn.Linear(512, 192)]).to(device, dtype)
    x, upstream = (3 * torch.randn(2, 2, 100, 192)).to(device, dtype)
    results = []
    for function, kind in (
        (gpt_ops.fused_feed_forward, dtype),
        (gpt_ops.feed_forward, torch.float32),
    ):
        leaves = [x.to(kind).detach().requires_grad_(), *layers.to(kind).parameters()]
        y = function(leaves[0], *layers)
        results.append([y, *torch.autograd.grad(y, leaves, upstream.to(kind))])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() <= 0.01 * expected.norm()
