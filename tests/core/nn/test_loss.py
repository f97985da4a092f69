"""The fused loss against torch's own cross-entropy."""

import pytest
import torch
from torch.nn import functional

from treadle.nn import Head, loss


def case(device, dtype, vocab, rows, tokens=700, width=32):
    generator = torch.Generator().manual_seed(vocab)
    shapes = ((2, tokens, width), (rows, width), (rows,))
    leaves = [
        torch.randn(s, generator=generator).to(device, dtype).requires_grad_() for s in shapes
    ]
    targets = torch.randint(vocab, (2, tokens), generator=generator).to(device)
    weights = (torch.rand(2, tokens, generator=generator) - 0.3).clamp(min=0).to(device)
    return leaves, targets, weights


def reference(leaves, targets, weights, vocab, scale):
    hidden, weight, bias = exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    logits = functional.linear(hidden, weight, bias)[..., :vocab]
    total = (
        functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none") * weights
    ).sum()
    return total, torch.autograd.grad(total * scale, exact)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(
    ("device", "dtype", "vocab", "rows", "tolerance"),
    [
        ("cpu", torch.float32, 100, 128, 1e-5),
        ("cpu", torch.float32, 8192, 8192, 1e-5),  # In several chunks.
        ("cpu", torch.bfloat16, 1000, 1024, 4e-2),
        pytest.param("cuda", torch.float32, 50_257, 50_304, 1e-5, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 261, 384, 4e-2, marks=pytest.mark.gpu),
    ],
)
def test_value_and_gradients(device, dtype, vocab, rows, tolerance, direct):
    leaves, targets, weights = case(device, dtype, vocab, rows)
    hidden, weight, bias = leaves
    expected, gradients = reference(leaves, targets, weights, vocab, 0.37)
    total = torch.ones_like(weight, dtype=torch.float32)
    sink = (total, 0.37) if direct else None
    head = Head(weight=weight, bias=bias, vocab_size=vocab, kernels=device == "cuda", sink=sink)
    value = head.cross_entropy(hidden, targets, weights)
    (value * 0.37).backward()
    assert value.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    got = [hidden.grad, total - 1 if direct else weight.grad, bias.grad]
    for mine, theirs in zip(got, gradients, strict=True):
        assert (mine - theirs).norm() <= tolerance * theirs.norm()
    assert not got[1][vocab:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [0.1, 1, 5])  # The last has losses far past bf16's range.
@pytest.mark.parametrize(
    ("vocab", "rows", "width"),
    [(261, 384, 32), pytest.param(5000, 5120, 200, marks=pytest.mark.large)],
)
def test_without_a_bias_the_matmul_exponentiates(vocab, rows, width, size, device):
    (hidden, weight, bias), targets, weights = case(
        device, torch.bfloat16, vocab, rows, 4300, width
    )
    hidden = (hidden * size).detach().requires_grad_()
    expected, gradients = reference([hidden, weight, 0 * bias], targets, weights, vocab, 1e-6)
    value = Head(weight=weight, vocab_size=vocab, kernels=True).cross_entropy(
        hidden, targets, weights
    )
    (value * 1e-6).backward()
    # Elsewhere, logits are rounded to bf16.
    tolerance = 0.01 if torch.cuda.get_device_capability()[0] == 9 else 0.2
    assert value.item() == pytest.approx(expected.item(), rel=tolerance / 100)
    for mine, theirs in zip((hidden.grad, weight.grad), gradients[:2], strict=True):
        assert (mine - theirs).norm() <= tolerance * theirs.norm()
    assert not weight.grad[vocab:].any()


def test_logits_leave_out_the_padding():
    (hidden, weight, _), _, _ = case("cpu", torch.float32, 100, 128)
    logits = Head(weight=weight, vocab_size=100).logits(hidden)
    torch.testing.assert_close(logits, hidden @ weight[:100].T)


def test_a_target_far_below_the_largest_logit_has_an_exact_loss():
    weight = torch.zeros(128, 1)
    weight[5], weight[90] = -150, 150
    hidden = torch.ones(1, 1, requires_grad=True)
    value = Head(weight=weight, vocab_size=100).cross_entropy(
        hidden, torch.tensor([5]), torch.ones(1)
    )
    value.backward()
    assert (value.item(), hidden.grad.item()) == (300, 300)


@pytest.mark.gpu
@pytest.mark.parametrize("valid", [0, 20_000, 20_096])
@pytest.mark.parametrize("slope", [0, 0.02])  # Rising logits make the kernel go back and rescale.
def test_the_kernel_matches_its_twin(valid, slope, device):
    from treadle.nn import loss_kernel

    logits = (torch.randn(64, 20_096) * 5 + torch.arange(20_096) * slope).to(device)
    results = []
    for exponentiate in (loss.exponentiate, loss_kernel.exponentiate):
        reference, total = exponentiate(powers := logits.clone(), valid)
        results.append((reference + total.log(), powers / total.clamp(min=1e-30)[:, None]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)
