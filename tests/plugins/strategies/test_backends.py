"""Which compiled blocks a restart takes from the cache, with both of their passes."""

import pytest
import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import checkpoint

from treadle_plugins.strategies import blocks

slope = [2.0]


@torch.library.custom_op("a_plugin::doubled", mutates_args=())
def doubled(x: Tensor) -> Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _ctx, upstream: slope[0] * upstream)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return doubled(x)

    @staticmethod
    def backward(ctx, upstream):
        return slope[0] * upstream


@torch.compiler.allow_in_graph
def untraced(x):
    return slope[0] * x


class Untraced(Doubled):
    @staticmethod
    def backward(ctx, upstream):
        return untraced(upstream)


def gradient_after_a_start(forward):
    torch.compiler.reset()
    counters.clear()
    (block := nn.Module()).forward = forward
    blocks.wrap(block, "none", compiled=True, kernels=True)
    block(x := torch.ones(1, requires_grad=True)).backward()
    return x.grad.item()


@pytest.mark.parametrize(
    ("forward", "is_cached", "edited"),
    [
        (lambda x: Doubled.apply(x), True, 3),
        (lambda x: Untraced.apply(x), False, 3),
        (lambda x: doubled(Doubled.apply(x)), False, 9),
        (lambda x: checkpoint(doubled, Doubled.apply(x), use_reentrant=False), False, 9),
    ],
)
def test_an_edit_to_a_backward_pass_is_never_lost_to_the_cache(forward, is_cached, edited):
    with fresh_cache():
        slope[0] = 2.0
        assert gradient_after_a_start(forward) == gradient_after_a_start(forward)
        assert counters["aot_autograd"]["autograd_cache_hit"] == is_cached
        slope[0] = 3.0
        assert gradient_after_a_start(forward) == edited
