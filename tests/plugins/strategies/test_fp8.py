"""The FP8 layer with kernels against torchao's."""

import copy

import pytest
import torch
from torch import nn

from treadle_plugins.strategies import fp8


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-6, 1.0, 0.0])
def test_the_kernels_follow_torchao(size, device="cuda"):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(208, 400)).to(device, torch.bfloat16)
    x, upstream = (size * torch.randn(3, 48, n).to(plain[0].weight) for n in (208, 400))
    results = []
    for kernels in (False, True):
        fp8.convert(block := copy.deepcopy(plain), 1, x.device, kernels)
        leaves = [x.clone().requires_grad_(), *block.parameters()]
        y = block(leaves[0])
        results.append((y, *torch.autograd.grad(y, leaves, upstream)))
        with torch.no_grad():
            assert block(x).equal(y)
    for expected, got in zip(*results, strict=True):
        assert (got - expected).norm() <= 2e-3 * expected.norm()  # FP8's own error is 4e-2.
