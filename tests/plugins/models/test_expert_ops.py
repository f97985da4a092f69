"""The grouped path through the experts, against every expert run on every token in fp64."""

import copy

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from treadle.nn import Batch
from treadle_plugins.models import LlamaMoE
from treadle_plugins.models.kernels import expert_ops
from treadle_plugins.models.llama_moe.layers import SwiGLUExperts
from treadle_plugins.models.llama_moe.mixture import Mixture
from treadle_plugins.strategies import fp8

WIDTH, EXPERTS, ACTIVE = 32, 8, 2
MIXTURE = Mixture(
    experts=EXPERTS,
    active=ACTIVE,
    expert_ffn=24,
    shared=0,
    dense_layers=(),
    scores="softmax",
    normalize=True,
)
USED = {"all": range(EXPERTS), "not the first or last": [1, 2, 4, 6], "two": [3, 4]}


def dense(experts, x, chosen, weights):
    gate, up = torch.einsum("ti,eoi->teo", x, experts.gate_up.weight).chunk(2, -1)
    answers = torch.einsum("tei,eoi->teo", functional.silu(gate) * up, experts.down.weight)
    return torch.einsum(
        "tj,tje,teo->to", weights, functional.one_hot(chosen, EXPERTS).to(x), answers
    )


def results(mix, experts, x, chosen, weights):
    leaves = [each.detach().requires_grad_() for each in (x, weights)]
    y = mix(experts, leaves[0], chosen, leaves[1])
    return y, *torch.autograd.grad(y, [*leaves, *experts.parameters()], x)


def assert_follows_dense(mix, used, tokens, device, dtype):
    torch.manual_seed(0)
    experts, used = SwiGLUExperts(WIDTH, MIXTURE), list(USED[used])
    for parameter in experts.parameters():
        parameter.data.normal_(0, 0.2)
    experts.to(device, dtype)
    chosen = torch.tensor(used)[torch.rand(tokens, len(used)).topk(ACTIVE).indices].to(device)
    x, weights = torch.randn(tokens, WIDTH).to(device, dtype), torch.rand(tokens, ACTIVE).to(device)
    got = results(mix, experts, x, chosen, weights)
    exact = results(dense, copy.deepcopy(experts).double(), x.double(), chosen, weights.double())
    for ours, expected in zip(got, exact, strict=True):
        assert (ours - expected).norm() <= (
            1e-6 if dtype == torch.float32 else 0.02
        ) * expected.norm()
    idle = [expert for expert in range(EXPERTS) if expert not in used]
    assert not any(gradient[idle].any() for gradient in got[-2:])


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("used", USED)
def test_the_plain_loop(used, tokens):
    assert_follows_dense(expert_ops.mix, used, tokens, "cpu", torch.float32)


@pytest.mark.parametrize("used", USED)
def test_torchs_grouped_matmul_on_the_cpu(used, monkeypatch):
    """It checks strides as on a GPU. Here it also leaves NaN for an empty group's product."""
    real, calls = functional.grouped_mm, []

    def careless(left, right, *, offs):
        calls.append(product := real(left, right, offs=offs))
        if product.ndim == 3:
            product[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return product

    monkeypatch.setattr(functional, "grouped_mm", careless)
    monkeypatch.setattr(expert_ops, "_has_grouped_mm", lambda _device: True)
    assert_follows_dense(expert_ops.mix, used, 37, "cpu", torch.bfloat16)
    assert len(calls) == 6


def test_the_grouped_matmuls_read_no_value_on_a_gpu(monkeypatch):
    """A fake tensor has no values, so whatever would make the host wait for one raises."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device=None: (9, 0))
    with FakeTensorMode(), torch.device("cuda"):
        rows, sizes = torch.empty(74, 32, dtype=torch.bfloat16), torch.empty(8, dtype=torch.int64)
        weight, gradient = rows.new_empty(8, 48, 32), rows.new_empty(74, 48)
        for op, inputs in (
            (expert_ops.grouped_matmul, (rows, weight.mT, sizes)),
            (expert_ops.grouped_matmul, (gradient, weight, sizes)),
            (expert_ops._grouped_outer, (gradient, rows, sizes)),
        ):
            got, declared = op._init_fn(*inputs), op(*inputs)
            assert got.is_cuda
            assert (got.shape, got.stride()) == (declared.shape, declared.stride())


def one_block():
    network = LlamaMoE(layers=1, width=WIDTH, heads=4, shared=1, expert_ffn=32).build(64, 16)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in network.named_tensors().items():
        network.initialize(name, tensor.data, generator)
    return network


def test_fp8_takes_only_attention_and_the_shared_experts():
    network, batch = one_block(), Batch.of_tokens(torch.arange(16)[None])
    block, expected = network.blocks[0], network(batch).hidden
    fp8.convert(block, 1, torch.device("cpu"), kernels=False)
    converted = {name for name, layer in block.named_modules() if "Float8" in type(layer).__name__}
    assert converted == {"qkv", "out", "shared.gate_up", "shared.down"}
    (got := network(batch).hidden).sin().sum().backward()
    assert 0 < (got - expected).norm() < 0.05 * expected.norm()
    assert all(p.grad.any() and p.grad.isfinite().all() for p in block.parameters())


def test_a_block_compiles_whole_and_once_for_any_routing():
    network = one_block()
    compiled = copy.deepcopy(network)
    compiled.blocks[0].compile(backend="aot_eager", fullgraph=True, dynamic=False)
    for stance, tokens in (("default", torch.arange(16)), ("fail_on_recompile", torch.ones(16))):
        with torch.compiler.set_stance(stance):
            for each in (network, compiled):
                each(Batch.of_tokens(tokens.long()[None])).hidden.sin().sum().backward()
    gradients = [[p.grad for p in each.blocks.parameters()] for each in (network, compiled)]
    torch.testing.assert_close(*gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("tokens", [1, 4099])
@pytest.mark.parametrize("used", USED)
def test_on_a_gpu(used, tokens, compiled):
    mix = torch.compile(expert_ops.mix, fullgraph=True) if compiled else expert_ops.mix
    torch.full((1 << 19,), torch.nan, dtype=torch.bfloat16, device="cuda")  # Memory to be reused.
    assert_follows_dense(mix, used, tokens, "cuda", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [40, 2500])
def test_the_routing_kernel_spreads_and_collects(width, device):
    places = torch.randperm(37 * 3, device=device).view(37, 3)
    x, rows = (torch.randn(count, width, device=device) for count in (37, 37 * 3))
    assert expert_ops._route(x, places, False)[places].equal(x[:, None].expand(-1, 3, -1))
    torch.testing.assert_close(expert_ops._route(rows, places, True), rows[places].sum(1))


@pytest.mark.gpu
def test_the_host_never_waits_for_a_gpu():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("elsewhere torch loops over the groups")
    experts = SwiGLUExperts(WIDTH, MIXTURE).to("cuda", torch.bfloat16)
    weights, chosen = torch.rand(100, EXPERTS, device="cuda").topk(ACTIVE)
    x = torch.randn(100, WIDTH, device="cuda", dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y, *_ = results(expert_ops.mix, experts, x, chosen, weights)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.shape == x.shape
