"""The FP8 layers with kernels against torchao's, and the FP8 head against exact arithmetic."""

import copy

import pytest
import torch
from torch import nn

from treadle.nn import Head
from treadle_plugins.models.kernels.feed_forward_ops import feed_forward
from treadle_plugins.strategies import blocks, fp8, fp8_cublas, fp8_ops
from treadle_plugins.strategies.fp8_head import Fp8Head
from treadle_plugins.strategies.fp8_ops import GRADIENTS, VALUES

GPU = pytest.mark.gpu


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-6, 1.0, 0.0])
def test_the_kernels_follow_torchao(size, device):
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


@GPU
@pytest.mark.parametrize(("inner", "gates"), [(768, 384), (208, 52)])
@pytest.mark.parametrize("outlier", [1, 30])  # One token far above the rest loosens the bound.
def test_the_fused_swiglu_is_as_accurate_as_torchao(inner, gates, outlier, device):
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Linear(96, 2 * inner, False), nn.Linear(inner, 96, False)])
    layers.to(device, torch.bfloat16)
    x, upstream = torch.randn(2, 3, 48, 96).to(layers[0].weight)
    x[0, 0] *= outlier
    upstream[0, 0] = 0
    upstream *= 1e-5

    def results(block):
        leaves = [x.to(block[0].weight).detach().requires_grad_(), *block.parameters()]
        y = feed_forward(leaves[0], *block, gates)
        return y[1:], *torch.autograd.grad(y, leaves, upstream.to(y))

    exact = results(copy.deepcopy(layers).float())
    fp8.convert(torchao := copy.deepcopy(layers), 1, x.device, kernels=False)
    fp8.convert(layers, 1, x.device, kernels=True)
    assert layers[0].fuses_with(layers[1])
    for got, theirs, expected in zip(results(layers), results(torchao), exact, strict=True):
        assert (got - expected).norm() <= 1.1 * (theirs - expected).norm()


class Layers(nn.Module):
    """A lone layer, and a feed-forward one."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(96, 96, False)
        self.up, self.down = nn.Linear(96, 256, False), nn.Linear(128, 96, False)

    def forward(self, x):
        return feed_forward(self.first(x), self.up, self.down, 128)


@GPU
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize("keeps_casts", [False, True])
def test_compiled_layers_add_each_micro_batchs_gradient_to_their_totals(
    recompute, keeps_casts, device
):
    """The compiler isn't told of those writes, so it could drop or repeat one."""
    torch.compiler.reset()
    plain = Layers().to(device, torch.bfloat16)
    batches, upstream = torch.randn(2, 2, 48, 96).to(plain.up.weight)
    fp8.convert(plain, 1, batches.device, kernels=True)
    compiled = copy.deepcopy(plain)
    for layer in compiled.children():
        layer.total = torch.zeros_like(layer.weight, dtype=torch.float32)
    fp8.begin_step(compiled, keeps_casts)
    blocks.wrap(compiled, recompute, compiled=True, kernels=True)
    for block in (plain, compiled):
        for x, above in zip(batches, upstream, strict=True):
            block(x.clone().requires_grad_()).backward(above)
    for theirs, mine in zip(plain.children(), compiled.children(), strict=True):
        assert mine.weight.grad is None
        assert (mine.total - theirs.weight.grad).norm() <= 0.02 * theirs.weight.grad.norm()


@GPU
def test_kept_casts_follow_the_weights_and_serve_only_the_step(device):
    plain = Layers().to(device, torch.bfloat16)
    x, upstream = torch.randn(2, 48, 96).to(plain.up.weight)
    fp8.convert(plain, 1, x.device, kernels=True)
    keeping = copy.deepcopy(plain)

    def results(block):
        leaves = [x.clone().requires_grad_(), *block.parameters()]
        y = block(leaves[0])
        return y, *torch.autograd.grad(y, leaves, upstream)

    for _ in range(2):
        fp8.begin_step(keeping, keeps_casts=True)
        for got, expected in zip(results(keeping), results(plain), strict=True):
            assert (got - expected).norm() <= 0.01 * expected.norm()
        for weight in plain.parameters():
            nn.init.normal_(weight, std=0.3)
        keeping.load_state_dict(plain.state_dict())
        with torch.no_grad():
            assert keeping(x).equal(plain(x))


def drawn_in_fp8(rows, columns, dtype, device):
    """The matrix and its scale."""
    peak = fp8_ops.peak_of(drawn := torch.randn(rows, columns, device=device))
    return fp8_ops.plain_cast(drawn, peak, dtype), fp8_ops.scale_of(peak, dtype)


@GPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "tokens", "offset"), [(8208, 144, 0), (8208, 4112, 0), (208, 144, 0), (208, 144, 8)]
)
def test_a_product_is_added_to_its_total(rows, tokens, offset, dtype, device):
    """The last total's address doesn't suit cuBLAS."""
    a, a_scale = drawn_in_fp8(rows, tokens, GRADIENTS, device)
    b, b_scale = drawn_in_fp8(2064, tokens, VALUES, device)
    room = (tokens**0.5 * torch.randn(offset + rows * 2064, device=device)).to(dtype)
    total = room[offset:].view(rows, 2064)
    expected = total + (a.float() * a_scale) @ (b.float() * b_scale).T
    fp8_ops.add_product(total, a, a_scale, b, b_scale)
    assert (total - expected).norm() <= 3e-3 * expected.norm()
    assert fp8_cublas.try_to_add(total, a, a_scale, b, b_scale) == (total.is_cuda and not offset)


@GPU
@pytest.mark.parametrize(
    ("tokens", "terms"),
    [(6160, 144), (208, 144), pytest.param(6160, 4096, marks=pytest.mark.large)],
)
def test_an_inputs_gradient_comes_with_its_peak(tokens, terms, device):
    """Many tokens suit the matmul that finds it, and end in parts of tiles."""
    gradient, scale = drawn_in_fp8(tokens, terms, GRADIENTS, device)
    weight = torch.randn(terms, 2064, device=device, dtype=torch.bfloat16)
    matrix = fp8_ops.Matrix(weight, fp8_ops.peak_of(weight), None, None)
    weight8 = fp8_ops.plain_cast(weight, matrix.peak, VALUES).float()
    expected = (gradient.float() * scale) @ (weight8 * fp8_ops.scale_of(matrix.peak, VALUES))
    got, peak = fp8_ops.input_gradient_and_peak(gradient, scale, matrix)
    assert (got - expected).norm() <= 3e-3 * expected.norm()
    assert peak.item() == pytest.approx(got.abs().max().item(), rel=2**-8)


def head_results(kind, dtype, device, tokens, mode, kernels=False):
    """The loss and the gradients, with a vocabulary of 1,000 in 1,040 rows."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 64).bfloat16(), (0.3 * torch.randn(1040, 64)).bfloat16()
    hidden = hidden.to(device, dtype).requires_grad_()
    weight = weight.to(device, dtype).requires_grad_(mode != "frozen")
    targets, weights = torch.randint(1000, (tokens,)), (torch.rand(tokens) - 0.3).clamp(min=0)
    total = torch.zeros_like(weight, dtype=torch.float32)
    sink = (total, 1e-4) if mode == "sink" else None
    head = kind(weight=weight, vocab_size=1000, sink=sink, kernels=kernels)
    loss = head.cross_entropy(hidden, targets.to(device), weights.to(device))
    (loss * 1e-4).backward()
    assert (weight.grad is None) == (mode != "autograd")
    return loss.item(), hidden.grad.float(), total if weight.grad is None else weight.grad.float()


@pytest.mark.parametrize("mode", ["autograd", "sink", "frozen"])
@pytest.mark.parametrize(
    ("device", "tokens"), [("cpu", 301), pytest.param("cuda", 21_001, marks=GPU)]
)
def test_the_head_follows_fp32(device, tokens, mode):
    expected_loss, *expected = head_results(Head, torch.float32, device, tokens, mode)
    loss, *got = head_results(Fp8Head, torch.bfloat16, device, tokens, mode)
    assert loss == pytest.approx(expected_loss, rel=3e-3)
    for mine, theirs in zip(got, expected, strict=True):
        assert (mine - theirs).norm() <= 0.1 * theirs.norm()
    assert not got[1][1000:].any()


@GPU
@pytest.mark.parametrize("tokens", [301, pytest.param(21_001, marks=pytest.mark.large)])
def test_the_heads_kernels_follow_their_twins(tokens, device):
    (expected_loss, *expected), (loss, *got) = (
        head_results(Fp8Head, torch.bfloat16, device, tokens, "sink", kernels)
        for kernels in (False, True)
    )
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    for mine, theirs in zip(got, expected, strict=True):
        assert (mine - theirs).norm() <= 0.01 * theirs.norm()
