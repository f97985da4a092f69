"""Sliding windows and stretched positions, against transformers."""

import pytest
import torch
import transformers

import hf_models as hf
from treadle.nn import Attention, Batch, KVCache
from treadle_plugins.models import Llama

IDS = torch.randint(256, (2, 100), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SLIDING = {"sliding_window": 9, "use_sliding_window": True}
CASES = {
    "window": ("mistral", {"sliding_window": 9}),
    "window_in_later_layers": ("qwen2", {**SLIDING, "max_window_layers": 1}),
    "by_layer": ("qwen3", {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}),
    "yarn": ("qwen3", {"rope_parameters": {**YARN, "rope_theta": 100.0}}),
    "tuned_yarn": ("llama", {"rope_parameters": {
        **YARN, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3,
    }}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
}  # fmt: skip


def assert_close(ours, theirs):
    print(f"largest difference in logits: {(ours - theirs).abs().max():.1e}")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def reloaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_parity_in_and_out(case, tmp_path):
    kind, changes = CASES[case]
    expected = hf.save(kind, tmp_path / "in", **changes)(IDS).logits
    model = Llama(pretrained=str(tmp_path / "in"))
    network = hf.load(model)
    assert_close(hf.logits(network, IDS, hf.CODEC.size), expected)
    out = hf.export(model, network, hf.CODEC, tmp_path / "out")
    torch.testing.assert_close(
        hf.stored_tensors(out), hf.stored_tensors(tmp_path / "in"), rtol=0, atol=0
    )
    assert torch.equal(reloaded(out)(IDS).logits, expected)


@torch.no_grad()
def test_an_older_config_without_layer_types(tmp_path):
    expected = hf.save("qwen2", tmp_path, **SLIDING, max_window_layers=1)(IDS).logits
    hf.edit_config(tmp_path, layer_types=None)
    network = hf.load(Llama(pretrained=str(tmp_path)))
    assert_close(hf.logits(network, IDS, hf.CODEC.size), expected)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
@pytest.mark.parametrize("settings", [{"yarn": 4.0}, {"window": 9, "positions": 128}])
@torch.no_grad()
def test_a_context_that_the_recipe_changes_is_exported(kind, settings, tmp_path):
    plain = {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "default"}}
    before = hf.save(kind, tmp_path / "in", **plain)(IDS).logits
    model = Llama(pretrained=str(tmp_path / "in"), **settings)
    network = hf.load(model)
    theirs = reloaded(hf.export(model, network, hf.CODEC, tmp_path / "out"))
    assert theirs.config.max_position_embeddings == network.structure.max_positions == 128
    assert_close(hf.logits(network, IDS, hf.CODEC.size), theirs(IDS).logits)
    assert (theirs(IDS).logits - before).abs().max() > 0.1


@torch.no_grad()
def test_a_window_with_packed_documents_and_with_the_cache(tmp_path):
    theirs = hf.save("mistral", tmp_path, sliding_window=9)
    network = hf.load(Llama(pretrained=str(tmp_path)))
    documents = IDS.split([30, 5, 65], dim=1)
    packed = Batch.of_tokens(IDS).replace(
        positions=torch.cat([torch.arange(d.shape[1]) for d in documents]).expand(2, -1),
        segments=torch.cat([torch.full_like(d, i) for i, d in enumerate(documents)], 1),
    )
    apart = torch.cat([theirs(document).logits for document in documents], 1)
    assert_close(hf.logits(network, packed, hf.CODEC.size), apart)

    for module in network.modules():
        if isinstance(module, Attention):
            module.cache = KVCache()
    spans = [(0, 4), (4, 5), (5, 30), (30, 31), (31, 100)]
    pieces = [hf.logits(network, Batch.of_tokens(IDS[:, a:b], a), hf.CODEC.size) for a, b in spans]
    assert_close(torch.cat(pieces, 1), theirs(IDS).logits)
