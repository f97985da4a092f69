"""Our attention kernels against the formula in fp32, and the statistics of their dropout."""

import pytest
import torch

from treadle.nn import Attention, Fusion
from treadle_plugins.models.kernels import attention_ops
from treadle_plugins.models.kernels.llama_ops import rotate, split_heads
from treadle_plugins.models.llama import rope
from treadle_plugins.strategies import blocks

SEQUENCES, WIDTH = 3, 64


def kept(factors, rate):
    draws = factors[:, :, 0, :, None] * factors[:, :, 1, None, :]
    return draws >= attention_ops.least_kept(rate)


def by_formula(groups, angles, factors, causal, rate):
    q, k, v = split_heads(groups)
    q, k = (rotate(x, *angles) if angles else x for x in (q, k))
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / WIDTH**0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    shares = scores.softmax(-1) * (kept(factors, rate) / (1 - rate) if rate else 1)
    return torch.einsum("bhij,bjhd->bihd", shares, v)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "queries", "causal", "rate", "rotated", "size"),
    [
        (320, 1, True, 0.1, False, 1),
        (192, 1, False, 0.4, False, 1),
        (64, 1, False, 0.0, False, 1),
        (320, 4, True, 0.0, True, 1),
        (128, 3, True, 0.1, True, 1),
        (128, 3, True, 0.1, False, 8),  # Scores in the hundreds, which exp can't take as they are.
    ],
)
def test_attend(tokens, queries, causal, rate, rotated, size, device):
    torch.manual_seed(0)
    groups = size * torch.randn(SEQUENCES, tokens, 2, queries + 2, WIDTH, device=device)
    narrow = groups.bfloat16().requires_grad_()
    wide = narrow.detach().float().requires_grad_()
    positions = torch.randint(999, (SEQUENCES, tokens), device=device)
    angles = rope.rotation(positions, WIDTH, 10_000, None) if rotated else ()

    torch.manual_seed(1)
    got = attention_ops.attend(Attention(causal=causal, dropout=rate), narrow, *angles)
    torch.manual_seed(1)
    expected = by_formula(wide, angles, attention_ops.draw_factors(groups), causal, rate)
    upstream = torch.randn_like(got)
    torch.autograd.backward([got, expected], [upstream, upstream.float()])
    pairs = zip((got, *split_heads(narrow.grad)), (expected, *split_heads(wide.grad)), strict=True)
    for mine, theirs in pairs:
        assert (mine - theirs).norm() <= (0.01 if size == 1 else 0.03) * theirs.norm()


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention(dropout=0.3)

    def forward(self, groups):
        return attention_ops.attend(self.attention, groups)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_compiled_backward_has_the_forward_mask_and_a_seed_repeats_it(recompute, device):
    """The output is linear in V, so sum(out do) = sum(v dv) only if the two masks are one."""
    blocks.wrap(block := Attending(), recompute, compiled=True, kernels=True)
    groups = torch.randn(SEQUENCES, 128, 2, 3, WIDTH, device=device).bfloat16().requires_grad_()
    outs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outs.append(out := block(groups))
        (gradient,) = torch.autograd.grad(out, groups, out)
        through_v = (groups * gradient)[:, :, :, 2].float().sum()
        assert through_v.item() == pytest.approx(out.float().square().sum().item(), rel=0.01)
    assert torch.equal(outs[0], outs[1])
    assert not torch.equal(outs[0], outs[2])


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_the_mask_looks_like_one_of_independent_draws(rate):
    """In its mean, and in how much its rows', columns' and pairs of rows' counts vary."""
    torch.manual_seed(0)
    tokens = 512
    factors = attention_ops.draw_factors(torch.empty(2, tokens, 4, 3, 1))
    noise = ((~kept(factors, rate)).float() - rate) / (rate * (1 - rate)) ** 0.5
    assert abs(noise.mean()) < 4 / noise.numel() ** 0.5
    apart = ~torch.eye(tokens, dtype=torch.bool)
    for mask in (noise, noise.mT):
        assert mask.sum(-1).std() / tokens**0.5 == pytest.approx(1, abs=0.05)
        assert (mask @ mask.mT)[:, :, apart].std() / tokens**0.5 == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("settings", "shape", "expected"),
    [
        ({"dropout": 0.1}, (1, 4096, 1, 64), True),
        ({"dropout": 0.1}, (1, 100, 1, 64), False),
        ({"dropout": 0.1}, (1, 128, 1, 128), False),
        ({"dropout": 0.1, "window": 9}, (1, 128, 1, 64), False),
        ({"dropout": 0.1, "cap": 9.0}, (1, 128, 1, 64), False),
        ({}, (16, 2048, 8, 64), True),
        ({}, (16, 4096, 8, 64), False),
        ({}, (1, 2048, 8, 64), False),
    ],
)
def test_what_the_kernels_leave_to_their_twin(settings, shape, expected, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    attention = Attention(**settings)
    assert not attention_ops.suits(attention, None, shape)
    Fusion().grant(attention)
    assert attention_ops.suits(attention, None, shape) == expected
    assert not attention_ops.suits(attention, torch.ones(1, dtype=torch.bool), shape)
    attention.register_forward_hook(lambda *_: None)  # As by context parallelism.
    assert not attention_ops.suits(attention, None, shape)
