"""Logits, tensors and token ids against transformers, on the way in and on the way out."""

import json

import pytest
import torch
import transformers

import hf_models as hf
from tiny_tokenizers import real
from treadle_plugins.huggingface_files import fetch_snapshot
from treadle_plugins.models import GPT, HF, Bert, Llama
from treadle_plugins.models.huggingface import tensors

OURS = {"llama": Llama, "mistral": Llama, "qwen2": Llama, "qwen3": Llama, "gpt2": GPT, "bert": Bert}
TEXT = "In 2024, module alu_32 (input [31:0] a) cost €1,234.50 —  naïve\n\tisn't it? 12345678"
IDS = torch.randint(256, (2, 100), generator=torch.Generator().manual_seed(0))


def assert_close(ours, theirs, tolerance=1e-4):
    difference = (ours - theirs).abs().max().item()
    print(f"largest difference in logits: {difference:.1e}")
    assert difference <= tolerance


def reload(kind, folder):
    model, report = hf.auto_class(kind).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


@pytest.mark.parametrize("kind", hf.FAMILIES)
@torch.no_grad()
def test_random_models_in_and_out(kind, tmp_path, monkeypatch):
    """The sequence is three times Llama 3.1's original length, and both folders are sharded."""
    theirs = hf.save(kind, tmp_path / "in", shard="20KB")
    model = OURS.get(kind, HF)(pretrained=str(tmp_path / "in"))
    assert model.prepare(hf.CODEC)
    network = hf.load(model)
    expected = theirs(IDS).logits
    assert expected.std() > 0.3
    assert_close(hf.logits(network, IDS, hf.CODEC.size), expected)

    monkeypatch.setattr(tensors, "FILE_BYTES", 30_000)
    out = hf.export(model, network, hf.CODEC, tmp_path / "out")
    assert kind not in OURS or (out / "model.safetensors.index.json").exists()
    torch.testing.assert_close(
        hf.stored_tensors(out), hf.stored_tensors(tmp_path / "in"), rtol=0, atol=0
    )
    assert torch.equal(reload(kind, out)(IDS).logits, expected)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.encode(TEXT, add_special_tokens=False) == hf.CODEC.encode(TEXT)
    assert len(tokenizer) == hf.CODEC.size


@pytest.mark.parametrize(
    ("name", "kind"), [(hf.SMOLLM2, "llama"), (hf.GPT2, "gpt2"), (hf.BERT, "bert")]
)
@torch.no_grad()
def test_real_models_in_and_out(name, kind, tmp_path):
    codec, model = real(name), OURS[kind](pretrained=name)
    ids = torch.tensor([codec.encode(TEXT)])
    network = hf.load(model, codec)
    expected = hf.auto_class(kind).from_pretrained(name, dtype=torch.float32)(ids).logits
    ours = hf.logits(network, ids, codec.size)
    if kind == "gpt2":
        # Its logits reach 320, where two spellings of the same GELU round 1.5e-4 apart.
        assert_close(ours, expected, 3e-4)
        same_kernel = {"activation_function": "gelu_pytorch_tanh"}
        assert_close(ours, hf.auto_class(kind).from_pretrained(name, **same_kernel)(ids).logits)
    else:
        assert_close(ours, expected)

    out = hf.export(model, network, codec, tmp_path / "out")
    original = hf.stored_tensors(fetch_snapshot(name, ["model.safetensors"], key="test"))
    original = {
        ("transformer." * (kind == "gpt2") + key)
        .replace("gamma", "weight")
        .replace("beta", "bias"): tensor
        for key, tensor in original.items()
        if not key.endswith(".attn.bias")  # GPT-2's causal mask.
    }
    exported = hf.stored_tensors(out)
    assert exported.keys() == original.keys()
    assert all(torch.equal(exported[key], original[key].float()) for key in original)
    assert torch.equal(reload(kind, out)(ids).logits, expected)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.encode(TEXT, add_special_tokens=False) == codec.encode(TEXT)
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    assert tokenizer.chat_template == theirs.chat_template
    assert dict(tokenizer("One.", "Two.")) == dict(theirs("One.", "Two."))
    assert tokenizer.model_max_length == theirs.model_max_length
    if kind == "llama":
        assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == 0
    (out / "model.safetensors").unlink()


def test_rope_is_read_and_written_in_both_spellings(tmp_path):
    theirs = hf.save("llama", tmp_path / "in")
    old = {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": hf.LLAMA3_ROPE}
    hf.edit_config(tmp_path / "in", **old)
    model = Llama(pretrained=str(tmp_path / "in"))
    network = hf.load(model)
    assert_close(hf.logits(network, IDS, hf.CODEC.size), theirs(IDS).logits)
    config = json.loads(
        (hf.export(model, network, hf.CODEC, tmp_path / "out") / "config.json").read_text()
    )
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 500
    assert config["rope_scaling"] == hf.LLAMA3_ROPE


def test_a_longer_context_is_exported(tmp_path):
    hf.save("qwen2", tmp_path / "in", max_position_embeddings=64)
    model = Llama(pretrained=str(tmp_path / "in"), positions=128, rope_base=77.0)
    network = hf.load(model)
    theirs = reload("qwen2", hf.export(model, network, hf.CODEC, tmp_path / "out"))
    assert theirs.config.max_position_embeddings == 128
    assert theirs.config.rope_parameters["rope_theta"] == 77
    assert_close(hf.logits(network, IDS, hf.CODEC.size), theirs(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "plugin", "settings"),
    [
        ("llama", Llama, {}),
        ("llama", Llama, {"tied": False, "kv_heads": 2, "rope_base": 50.0}),
        ("qwen3", Llama, {"qk_norm": True}),
        ("qwen3", Llama, {"qk_norm": True, "window": 9}),
        ("mistral", Llama, {"window": 9, "yarn": 4.0, "original_positions": 32}),
        ("gpt2", GPT, {"ffn": 40}),
        ("bert", Bert, {}),
        ("gpt_neox", HF, {}),
    ],
)
@torch.no_grad()
def test_models_from_scratch_are_exported(kind, plugin, settings, tmp_path):
    model = plugin(layers=2, width=32, heads=4, **settings)
    network = model.build(hf.CODEC.size, 100).eval()
    network.tie()
    torch.manual_seed(0)
    for parameter in network.parameters():
        parameter.normal_(0.5 * (parameter.ndim == 1), 0.25)
    theirs = reload(kind, hf.export(model, network, hf.CODEC, tmp_path / "out"))
    assert_close(hf.logits(network, IDS, hf.CODEC.size), theirs(IDS).logits)
    assert theirs.config.eos_token_id == hf.CODEC.special.end
    assert theirs.config.max_position_embeddings >= 100
