"""The Triton kernels against their plain twins."""

import pytest
import torch

from treadle_plugins.models.kernels import llama_ops

pytestmark = pytest.mark.gpu


def assert_twins(plain, fused, groups, *more):
    results = []
    for function in (plain, fused):
        leaf = groups.clone().requires_grad_()
        outputs = function(leaf, *more)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(0)
        upstream = [torch.randn(output.shape, device=leaf.device) for output in outputs]
        results.append((*outputs, *torch.autograd.grad(outputs, leaf, upstream)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 6, 64), (3, 5, 80), (1, 3, 2)])
def test_split_and_rotate(shape, device):
    groups = torch.randn(2, 5, *shape, device=device)
    angles = torch.randn(2, 5, shape[-1] // 2, device=device)
    twins = (llama_ops.split_and_rotate, llama_ops.fused_split_and_rotate)
    assert_twins(*twins, groups, angles.cos(), angles.sin())


@pytest.mark.parametrize("width", [1792, 171])
def test_swiglu(width, device):
    groups = torch.randn(2, 5, 3, 2 * width, device=device)
    assert_twins(llama_ops.swiglu, llama_ops.fused_swiglu, groups)
