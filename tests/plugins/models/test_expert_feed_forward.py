"""The experts' fused kernels against their twin in fp64, and the table that cuts rows in bands."""

import copy
import random

import pytest
import torch

from treadle.nn import Fusion
from treadle_plugins.models.kernels import expert_feed_forward, expert_ops
from treadle_plugins.models.llama_moe.layers import SwiGLUExperts
from treadle_plugins.models.llama_moe.mixture import Mixture

SIZES = {
    "uneven": [0, 1, 127, 128, 129, 0, 700, 63, 0],
    "one row": [0, 1],
    "one expert": [256],
    "more tiles than programs": [3000, 1, 9000, 5555],
}


def test_the_bands_hold_each_row_once_and_with_its_expert():
    generator = random.Random(0)
    for _ in range(200):
        count = generator.randint(1, 9)
        sizes = [generator.choice([0, 1, 127, 128, 129, 256, 300]) for _ in range(count)]
        table, used = expert_feed_forward.bands_of(torch.tensor(sizes).int(), sum(sizes))
        assert used <= len(table)
        found = [
            (start + row, expert)
            for expert, start, size, first in table[:used].tolist()
            for row in range(first, min(first + 128, size))
        ]
        owners = [expert for expert, size in enumerate(sizes) for _ in range(size)]
        assert found == list(enumerate(owners))


def experts_of(count, device, ffn=512):
    mixture = Mixture(
        experts=count, active=1, expert_ffn=ffn, shared=0, dense_layers=(), scores="softmax",
        normalize=True,
    )  # fmt: skip
    experts = SwiGLUExperts(256, mixture)
    for parameter in experts.parameters():
        parameter.data.normal_(0, 0.06)
    return experts.to(device, torch.bfloat16)


def test_sizes_that_leave_part_of_a_tile_and_layers_with_hooks_take_the_twin():
    def suits(experts):
        for layer in experts.children():
            Fusion().grant(layer)
        rows = torch.zeros(5, 256, requires_grad=True)
        return expert_feed_forward.suits(rows, experts.gate_up, experts.down)

    hooked = experts_of(2, "cpu")
    hooked.down.register_forward_hook(print)
    candidates = (experts_of(2, "cpu"), experts_of(2, "cpu", ffn=384), hooked)
    assert [suits(experts) for experts in candidates] == [True, False, False]


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("total", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("case", "compiled"),
    [
        ("uneven", False),
        ("one row", False),
        ("one expert", False),
        pytest.param("more tiles than programs", False, marks=pytest.mark.large),
        ("uneven", True),
    ],
)
def test_values_and_gradients(case, compiled, total, device):
    sizes = torch.tensor(SIZES[case], device=device)
    experts = experts_of(len(sizes), device)
    x, upstream = torch.randn(2, sum(SIZES[case]), 256, device=device).bfloat16()
    weights = torch.rand(len(x), device=device)

    def results(module, call, x, weights):
        leaves = [each.detach().requires_grad_() for each in (x, weights)]
        for _ in range(2):
            (y := call(*leaves, sizes)).backward(upstream.to(y))
        matrices = [
            layer.weight.grad if layer.weight.grad is not None else Fusion.of(layer).total
            for layer in module.children()
        ]
        return y, *(leaf.grad for leaf in leaves), *matrices

    twin = copy.deepcopy(experts).double()
    expected = results(twin, twin, x.double(), weights.double())
    for layer in experts.children():
        Fusion(total and torch.zeros_like(layer.weight, dtype=total)).grant(layer)
    assert expert_feed_forward.suits(x.clone().requires_grad_(), experts.gate_up, experts.down)
    torch.full((1 << 24,), torch.nan, device=device)  # Memory to be reused.
    call = torch.compile(experts, fullgraph=True, dynamic=False) if compiled else experts
    got = results(experts, call, x, weights)
    for ours, exact in zip(got, expected, strict=True):
        assert (ours - exact).norm() <= 0.01 * exact.norm()
    assert not any(gradient[sizes == 0].any() for gradient in got[-2:])


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_the_host_never_waits():
    experts, sizes = experts_of(2, "cuda"), torch.tensor([100, 200], device="cuda")
    for layer in experts.children():
        Fusion().grant(layer)
    x = torch.randn(300, 256, device="cuda").bfloat16().requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        experts(x, torch.rand(300, device="cuda"), sizes).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@pytest.mark.gpu
def test_the_routers_logits_are_not_rounded():
    leaves = [torch.randn(*shape, device="cuda").bfloat16() for shape in ((3, 50, 256), (6, 256))]
    x, weight = (leaf.requires_grad_() for leaf in leaves)
    got, exact = expert_ops.wide_linear(x, weight), x.double() @ weight.double().T
    assert (got - exact).norm() <= 1e-5 * exact.norm()
    gradients = [torch.autograd.grad(y.sin().sum(), leaves) for y in (got, exact)]
    for ours, expected in zip(*gradients, strict=True):
        assert (ours - expected).norm() <= 0.01 * expected.norm()
