"""The projection to Q, K and V with its backward kernel, against autograd."""

import pytest
import torch
from torch import nn

from treadle.nn import Fusion
from treadle_plugins.models.kernels import qkv_ops


@pytest.mark.gpu
@pytest.mark.parametrize("accumulating", [False, True])
@pytest.mark.parametrize(("tokens", "heads", "head_width"), [(1501, 12, 64), (5, 3, 20)])
def test_project(tokens, heads, head_width, accumulating, device):
    torch.manual_seed(0)
    layer = nn.Linear(48, 3 * heads * head_width).to(device)
    x = torch.randn(2, tokens, 48, device=device, requires_grad=True)
    upstream = torch.randn(3, 2, tokens, heads, head_width, device=device).unbind()
    plain = qkv_ops.project(x, layer, head_width)
    expected = *plain, *torch.autograd.grad(plain, [x, layer.weight, layer.bias], upstream)

    total = torch.ones_like(layer.weight) if accumulating else None
    Fusion(total=total).grant(layer)
    torch.autograd.backward(fused := qkv_ops.fused_project(x, layer, head_width), upstream)
    got = *fused, x.grad, total - 1 if accumulating else layer.weight.grad, layer.bias.grad
    for mine, theirs in zip(got, expected, strict=True):
        assert (mine - theirs).norm() <= 1e-3 * theirs.norm()
    assert (layer.weight.grad is None) == accumulating
