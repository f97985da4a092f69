"""The fused feed-forward layers against their plain twins in fp32."""

import copy

import pytest
import torch
from torch import nn

from treadle.nn import Fusion
from treadle_plugins.models.kernels import feed_forward_ops


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("accumulating", [False, True])
@pytest.mark.parametrize(("gates", "exact"), [(0, False), (0, True), (128, False), (384, False)])
@pytest.mark.parametrize("tokens", [50, 4500])  # Less than a tile, and several for each program.
def test_fused_feed_forward(tokens, gates, exact, accumulating, device):
    torch.manual_seed(0)
    up, down = nn.Linear(192, 1536 if gates else 768, not gates), nn.Linear(768, 192, not gates)
    fused = nn.ModuleList([up, down]).to(device, torch.bfloat16)
    plain = copy.deepcopy(fused).float()
    x, upstream = (3 * torch.randn(2, 2, tokens, 192)).to(device, torch.bfloat16)
    for layer in fused if accumulating else ():
        layer.total = torch.ones_like(layer.weight, dtype=torch.float32)
        Fusion(total=layer.total).grant(layer)

    def results(function, layers):
        leaf = x.to(layers[0].weight.dtype).detach().requires_grad_()
        (y := function(leaf, *layers, gates, exact)).backward(upstream.to(leaf.dtype))
        weights = [one.total - 1 if hasattr(one, "total") else one.weight.grad for one in layers]
        return y, leaf.grad, *weights, *(one.bias.grad for one in layers if not gates)

    twins = (feed_forward_ops.fused_feed_forward, fused), (feed_forward_ops.feed_forward, plain)
    for got, expected in zip(*(results(*twin) for twin in twins), strict=True):
        assert (got - expected).norm() <= 0.01 * expected.norm()
    assert (up.weight.grad is None) == accumulating


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_the_exact_gelu_is_not_the_tanh_one(device):
    """They differ by less than bf16's rounding, except well below zero."""
    up, down = (nn.Linear(256, 256).to(device, torch.bfloat16) for _ in range(2))
    for layer in (up, down):
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    x = torch.linspace(-3, -2.4, 256).to(up.weight)[None]
    got = feed_forward_ops.fused_feed_forward(x, up, down, exact=True)
    assert (got - nn.functional.gelu(x.float())).abs().max() < 1e-4  # The tanh form has 4.7e-4.
