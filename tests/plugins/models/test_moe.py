"""`llama_moe` against transformers: logits, tensors, gradients and generation."""

import pytest
import torch
import transformers

import hf_models as hf
from treadle import Refused
from treadle.config.resolved import Config
from treadle.nn import Attention, Batch, KVCache
from treadle_plugins.models import Llama, LlamaMoE
from treadle_plugins.models.huggingface.any_model import recipe_for

IDS = torch.randint(1, 256, (2, 100), generator=torch.Generator().manual_seed(0))
QWEN = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "head_dim": 16}
PUBLISHED = {
    "qwen3_moe": ("qwen3_moe", {**QWEN, "norm_topk_prob": True}),
    "unnormalised, and dense first": ("qwen3_moe", {**QWEN, "mlp_only_layers": [0]}),
    "every other layer": ("qwen3_moe", {**QWEN, "decoder_sparse_step": 2, "num_hidden_layers": 4}),
    "mixtral": ("mixtral", {"num_local_experts": 12}),
    "mixtral with a window": ("mixtral", {"num_local_experts": 4, "sliding_window": 24}),
}


@pytest.fixture(autouse=True)
def qwen3_moe(monkeypatch):
    monkeypatch.setitem(hf.FAMILIES, "qwen3_moe", hf.FAMILIES["qwen3"])


def assert_close(ours, theirs):
    difference = (ours - theirs).abs().max().item()
    print(f"largest difference in logits: {difference:.1e}")
    assert theirs.std() > 0.3 and difference <= 1e-4


def load(model):
    """With its starting weights, and what they lack initialised."""
    network = model.build(hf.CODEC.size, 128).eval()
    network.tie()
    read = model.starting_weights(network, hf.CODEC)
    for name, tensor in network.named_tensors().items():
        if (given := read(name)) is None:
            assert ".router." in name and not tensor.requires_grad
            network.initialize(name, tensor, torch.Generator())
        else:
            tensor.data.copy_(given)
    return network


def reload(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


def drawn(**settings):
    model = LlamaMoE(layers=2, width=32, heads=4, kv_heads=2, **settings)
    network = model.build(hf.CODEC.size, 100).eval()
    network.tie()
    torch.manual_seed(0)
    for name, tensor in network.named_tensors().items():
        if tensor.requires_grad:
            tensor.data.normal_(0.5 * (tensor.ndim == 1), 0.25)
        elif name.endswith("bias") and model.balance == "bias":
            tensor.normal_(0, 0.2)
        else:
            network.initialize(name, tensor, torch.Generator())
    return model, network


@pytest.mark.parametrize("case", PUBLISHED)
@torch.no_grad()
def test_published_architectures_in_and_out(case, tmp_path):
    kind, settings = PUBLISHED[case]
    theirs = hf.save(kind, tmp_path / "in", shard="60KB", **settings)
    model = LlamaMoE(pretrained=str(tmp_path / "in"))
    assert model.prepare(hf.CODEC)
    network, expected = load(model), theirs(IDS).logits
    assert_close(hf.logits(network, IDS, hf.CODEC.size), expected)
    out = hf.export(model, network, hf.CODEC, tmp_path / "out")
    torch.testing.assert_close(
        hf.stored_tensors(out), hf.stored_tensors(tmp_path / "in"), rtol=0, atol=0
    )
    assert torch.equal(reload(out)(IDS).logits, expected)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {"dense_layers": 1}),
        ("qwen3_moe", {"active": 1, "window": 20}),
        ("mixtral", {"qk_norm": False, "tied": False}),
        ("glm4_moe", {"shared": 2, "dense_layers": 1, "balance": "bias"}),
        ("glm4_moe", {"balance": "bias", "qk_norm": False}),
    ],
)
@torch.no_grad()
def test_models_from_scratch_are_exported_and_read_back(kind, settings, tmp_path):
    model, network = drawn(**settings)
    out = hf.export(model, network, hf.CODEC, tmp_path / "out")
    theirs, ours = reload(out), hf.logits(network, IDS, hf.CODEC.size)
    assert theirs.config.model_type == kind
    assert_close(ours, theirs(IDS).logits)
    again = load(LlamaMoE(pretrained=str(out)))
    assert torch.equal(hf.logits(again, IDS, hf.CODEC.size), ours)


def test_gradients_match_transformers(tmp_path):
    theirs = hf.save("qwen3_moe", tmp_path, **QWEN, norm_topk_prob=True)
    network = load(LlamaMoE(pretrained=str(tmp_path)))
    network(Batch.of_tokens(IDS)).hidden.sin().sum().backward()
    theirs.model(IDS).last_hidden_state.sin().sum().backward()
    for ours, layer in zip(network.blocks, theirs.model.layers, strict=True):
        for mine, reference in (
            (ours.router.weight, layer.mlp.gate.weight),
            (ours.experts.gate_up.weight, layer.mlp.experts.gate_up_proj),
            (ours.experts.down.weight, layer.mlp.experts.down_proj),
            (ours.ffn_norm.weight, layer.post_attention_layernorm.weight),
        ):
            assert (mine.grad - reference.grad).norm() < 1e-5 * reference.grad.norm()


@torch.no_grad()
def test_the_cache_gives_the_same_logits():
    _, network = drawn(shared=1, balance="bias")
    expected = hf.logits(network, IDS[:, :12], hf.CODEC.size)
    for module in network.modules():
        if isinstance(module, Attention):
            module.cache = KVCache()
    batches = [Batch.of_tokens(IDS[:, :8])]
    batches += [Batch.of_tokens(IDS[:, i : i + 1], i) for i in range(8, 12)]
    assert_close(torch.cat([hf.logits(network, b, hf.CODEC.size) for b in batches], 1), expected)


def test_a_folder_is_run_by_the_model_that_reads_it(tmp_path):
    hf.save("mixtral", tmp_path / "moe")
    hf.save("qwen3", tmp_path / "dense")
    assert "LlamaMoE" in str(Config.resolve(recipe_for(str(tmp_path / "moe"))).build("model"))
    with pytest.raises(Refused, match="Try: model=llama_moe "):
        Llama(pretrained=str(tmp_path / "moe")).build(hf.CODEC.size, 16)
    with pytest.raises(Refused, match="Try: model=llama "):
        LlamaMoE(pretrained=str(tmp_path / "dense")).build(hf.CODEC.size, 16)
    with pytest.raises(Refused, match=r"model\.experts: 5 contradicts"):
        LlamaMoE(pretrained=str(tmp_path / "moe"), experts=5).build(hf.CODEC.size, 16)


def test_a_bias_is_never_dropped_from_an_export(tmp_path):
    model, network = drawn()
    network.blocks[1].router.bias[3] = 0.1  # As a parent run could leave it.
    with pytest.raises(Refused, match="no place for a router's bias"):
        hf.export(model, network, hf.CODEC, tmp_path / "out")
