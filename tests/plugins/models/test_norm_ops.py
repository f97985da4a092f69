"""The norms' backward kernel against autograd."""

import pytest
import torch
from torch import nn

from treadle_plugins.models.kernels import norm_ops


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.LayerNorm, norm_ops.RMSNorm])
@pytest.mark.parametrize("shape", [(3, 1501, 768), (2, 3, 40), (1, 7, 5120)])
def test_branch(kind, shape, device):
    torch.manual_seed(0)
    norm = kind(shape[-1], 1e-3).to(device)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    x, *upstream = 1 + torch.randn(3, *shape, device=device)
    leaves = [x.clone().requires_grad_(), *norm.parameters()]
    results = []
    for function in (norm_ops.branch, norm_ops.fused_branch):
        outputs = function(leaves[0], norm)
        results.append((*outputs, *torch.autograd.grad(outputs, leaves, upstream)))
    for expected, got in zip(*results, strict=True):
        assert (got - expected).norm() <= 1e-5 * expected.norm()
