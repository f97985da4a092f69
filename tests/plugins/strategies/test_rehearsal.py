"""Running a graph's kernels on zeros while it compiles."""

import threading

import pytest
import torch
from torch import Tensor

from treadle_plugins.strategies import accumulating, backends, blocks, rehearsal

CPU = torch.device("cpu")
seen = []


@torch.library.custom_op("treadle::noted", mutates_args=())
def noted(
    x: Tensor, label: str, seed: Tensor | None = None, places: Tensor | None = None
) -> Tensor:
    if threading.current_thread().name.startswith("rehearsal"):
        seen.append((label, x.shape, x.stride(), x.dtype, x.count_nonzero().item()))
    return 2 * x


noted.register_fake(lambda x, *_: torch.empty_like(x))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return noted(x, "forward")

    @staticmethod
    def backward(ctx, upstream):
        return noted(upstream, "backward")


@pytest.fixture(autouse=True)
def without_generated_code(monkeypatch):
    """The rehearsal ends before the backend's result is used, so a quick backend will do."""
    quick = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda _name: quick)
    torch.compiler.reset()
    seen.clear()


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_both_passes_are_rehearsed_once_on_zeros(recompute):
    block = torch.nn.Module()
    block.forward = lambda x: Doubled.apply(Doubled.apply(x))
    blocks.wrap(block, recompute, compiled=True, kernels=True)
    x = torch.ones(3, 5, dtype=torch.bfloat16, requires_grad=True)
    for _ in range(2):
        block(x).sum().backward()
    layout = ((3, 5), (5, 1), torch.bfloat16, 0)
    assert sorted(seen) == [("backward", *layout), ("forward", *layout)]
    assert x.grad.eq(8).all()


def test_an_operator_with_a_seed_is_rehearsed_but_not_one_with_indices():
    @torch.compile(backend=backends.inductor)
    def both(x):
        return noted(x.T, "seed", torch.randint(9, (1,))) + noted(x.T, "indices", places=x.long())

    both(torch.ones(3, 5))
    assert seen == [("seed", (5, 3), (1, 5), torch.float32, 0)]


def test_it_leaves_the_totals_and_the_generator_alone():
    layer, total = torch.nn.Linear(5, 4), torch.full((4, 5), 7.0)
    accumulating.adopt(layer, total)
    blocks.wrap(layer, "none", compiled=True, kernels=True)
    before = torch.get_rng_state()
    layer(torch.ones(3, 5, requires_grad=True)).sum().backward()
    assert total.eq(10).all()
    assert torch.equal(torch.get_rng_state(), before)


def test_all_calls_have_ended_at_the_end_even_if_one_fails():
    released, ended = threading.Event(), []
    calls = [lambda: 1 / 0, lambda: ended.append(released.wait(60))]
    with rehearsal.rehearsing(calls, CPU):
        released.set()
    assert ended == [True]
