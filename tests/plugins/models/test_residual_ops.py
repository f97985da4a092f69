"""The kernels for dropout, the residual sum and LayerNorm, against plain PyTorch."""

import pytest
import torch
from torch import nn

from treadle_plugins.models.kernels import residual_ops
from treadle_plugins.strategies import blocks

pytestmark = pytest.mark.gpu


def mask_of(like, rate):
    """What the kernels multiply by after `torch.manual_seed(1)`."""
    torch.manual_seed(1)
    return residual_ops.fused_add(torch.zeros_like(like), torch.ones_like(like), rate)


@pytest.mark.parametrize(
    ("kind", "rate"), [("add", 0.1), ("branch", 0.1), ("norm", 0.1), ("norm", 0.0)]
)
@pytest.mark.parametrize(
    "shape", [pytest.param((3, 1501, 768), marks=pytest.mark.large), (2, 3, 40), (1, 7, 5120)]
)
def test_values_and_gradients(kind, rate, shape, device):
    torch.manual_seed(0)
    norm = nn.LayerNorm(shape[-1], 1e-3).to(device)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    x, y, *upstream = 1 + torch.randn(4, *shape, device=device)
    leaves = [x.requires_grad_(), y.requires_grad_()]
    total = x + y * (mask_of(x, rate) if rate else 1)
    torch.manual_seed(1)
    if kind == "add":
        twins = [total], [residual_ops.fused_add(x, y, rate)]
    elif kind == "branch":
        twins = [total, norm(total)], residual_ops.fused_add_and_branch(x, y, rate, norm)
    else:
        twins = [norm(total)], [residual_ops.fused_add_and_norm(x, y, rate, norm)]
    if kind != "add":
        leaves += norm.parameters()
    results = [[*out, *torch.autograd.grad(out, leaves, upstream[: len(out)])] for out in twins]
    for expected, got in zip(*results, strict=True):
        assert (got - expected).norm() <= 1e-5 * expected.norm()


def test_masks_have_the_rate_and_no_pattern(device):
    mask = mask_of(torch.empty(2000, 200, device=device), 0.1)
    assert mask.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    dropped = (mask == 0).float()
    assert dropped.mean().item() == pytest.approx(0.1, abs=0.002)
    for other in (dropped.roll(shift, axis) for shift in (1, 2, 4, 8) for axis in (0, 1)):
        assert (dropped * other).mean().item() == pytest.approx(0.01, abs=0.001)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.5)

    def forward(self, x, first, second):
        x = residual_ops.add(x, first * first, self.dropout)
        return residual_ops.add(x, second * second, self.dropout)


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_compiled_calls_draw_fresh_masks_and_backward_draws_the_same(recompute, device):
    blocks.wrap(block := Twice(), recompute, compiled=True)
    masks = []
    for _ in range(2):
        x, first, second = (torch.full((64, 128), v, device=device) for v in (0.0, 1.0, 2.0))
        result = block(x, first.requires_grad_(), second.requires_grad_())
        result.backward(torch.ones_like(result))
        assert result.equal((first * first.grad + second * second.grad) / 2)
        masks += [first.grad == 0, second.grad == 0]
    assert len(torch.stack(masks).flatten(1).unique(dim=0)) == 4
