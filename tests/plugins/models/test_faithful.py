"""`model=hf` trains just what is stored, and an export acts as its source did."""

import json
import logging
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hf_models as hf
from corpora import sentences
from treadle import Refused
from treadle_plugins.models import HF, Bert, Llama
from treadle_plugins.tokenizers import BPE, WordPiece
from treadle_plugins.tokenizers import HF as HFTokenizer
from treadle_plugins.tokenizers.byte_level import added_token

IDS = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("treadle"), "propagate", True)
    return caplog


def exported(model, out, codec=hf.CODEC):
    model.prepare(codec)
    return hf.export(model, hf.load(model, codec), codec, out)


def settings(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def add_tensors(folder, **tensors):
    file = folder / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items()} | tensors, file)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"num_hidden_layers": 1}, r"include model\.layers\.1"),
        ({"tie_word_embeddings": True}, "they differ. Set tie_word_embeddings"),
        ({"is_causal": False}, "is_causal.*would see the next token"),
    ],
)
def test_hf_refuses_weights_that_contradict_their_config(changes, said, tmp_path):
    hf.save("llama", tmp_path)
    hf.edit_config(tmp_path, **changes)
    with pytest.raises(Refused, match=said):
        HF(pretrained=str(tmp_path)).prepare(hf.CODEC)


def test_hf_refuses_quantised_weights_without_their_config(tmp_path):
    head = hf.save("llama", tmp_path).lm_head.weight.detach()
    add_tensors(tmp_path, **{"lm_head.weight": head.to(torch.float8_e4m3fn)})
    with pytest.raises(Refused, match=r"quantised: lm_head\.weight"):
        HF(pretrained=str(tmp_path)).prepare(hf.CODEC)


@pytest.mark.parametrize("plugin", [Llama, HF])
def test_an_adapter_beside_the_weights_is_refused(plugin, tmp_path):
    hf.save("llama", tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(Refused, match=r"adapter_config\.json.*merge"):
        plugin(pretrained=str(tmp_path)).prepare(hf.CODEC)


def test_hf_carries_a_pooler_into_the_export(tmp_path):
    hf.save("roberta", tmp_path / "in")
    add_tensors(tmp_path / "in", **{"roberta.pooler.dense.bias": torch.arange(32.0)})
    out = exported(HF(pretrained=str(tmp_path / "in")), tmp_path / "out")
    torch.testing.assert_close(hf.stored_tensors(out), hf.stored_tensors(tmp_path / "in"))


def test_gemma_stored_in_bf16_with_a_token_past_its_rows(tmp_path, monkeypatch):
    sizes = hf.FAMILIES["qwen3"] | {"hidden_size": 48}  # bf16 can't hold the root of 48.
    monkeypatch.setitem(hf.FAMILIES, "gemma3_text", sizes)
    hf.save("gemma3_text", tmp_path).bfloat16().save_pretrained(tmp_path)
    spec = hf.CODEC.definition.spec
    added = [*spec["added_tokens"], added_token("<image>", hf.CODEC.size)]
    replace(hf.CODEC.definition, spec=spec | {"added_tokens": added}).save(tmp_path)
    codec, model = HFTokenizer(path=str(tmp_path)).build(()), HF(pretrained=str(tmp_path))
    assert "261 tokens kept, 0 moved, 1 added" in str(model._rows(codec))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ours = hf.logits(hf.load(model, codec), IDS, hf.CODEC.size)
    torch.testing.assert_close(ours, theirs(IDS).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("kind", "plugin"), [("llama", Llama), ("llama", HF), ("gpt_neox", HF)])
def test_an_export_changes_nothing_that_training_did_not(kind, plugin, tmp_path):
    hf.save(kind, tmp_path / "in")
    before = settings(tmp_path / "in")
    out = exported(plugin(pretrained=str(tmp_path / "in")), tmp_path / "out")
    after, rope = settings(out), before["rope_parameters"]
    assert before.items() <= after.items()
    assert not any(settings(out, "treadle_changes.json")["changes"].values())
    if kind == "llama":  # As transformers 4 reads them.
        assert (after["rope_theta"], after["rope_scaling"]) == (500, hf.LLAMA3_ROPE)
    else:
        assert (after["rotary_emb_base"], after["rotary_pct"]) == (rope["rope_theta"], 0.25)
    names = settings(out, "tokenizer_config.json")["model_input_names"]
    assert names == ["input_ids", "attention_mask"]


def test_an_export_says_what_training_changed(tmp_path, messages):
    hf.save("llama", tmp_path / "in", eos_token_id=260, vocab_size=320)
    hf.edit_config(tmp_path / "in", auto_map={"AutoModel": "modeling_mine.Mine"})
    model = HF(pretrained=str(tmp_path / "in"), config={"rope_theta": 77.0})
    with messages.at_level("INFO", "treadle"):
        out = exported(model, tmp_path / "out")
    changes = settings(out, "treadle_changes.json")["changes"]
    assert changes["config.json"].keys() == {"auto_map", "vocab_size", "rope_parameters"}
    assert changes["generation_config.json"] == {"eos_token_id": [260, [260, hf.CODEC.special.end]]}
    assert "vocab_size (320 to 261)" in messages.text
    assert settings(out)["rope_theta"] == settings(out)["rope_parameters"]["rope_theta"] == 77


def test_an_export_whose_ids_transformers_would_change_warns(tmp_path, messages):
    codec = BPE(vocab_size=280).build(["pay 1234 and 1000000 in 2024"] * 9)
    hf.save("qwen2", tmp_path / "in", codec)
    out = exported(Llama(pretrained=str(tmp_path / "in")), tmp_path / "out", codec)
    assert "insists on Qwen2Tokenizer" in messages.text
    advised = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    assert advised("in 2024").input_ids == codec.encode("in 2024")


def test_a_wordpiece_export_fills_masks(tmp_path):
    codec = WordPiece(vocab_size=300).build(sentences(100))
    model = Bert(layers=1, width=16, heads=2)
    network = model.build(codec.size, 16).eval()
    network.tie()
    torch.manual_seed(0)
    for parameter in network.parameters():
        parameter.detach().normal_(0, 0.5)
    fill = transformers.pipeline("fill-mask", str(hf.export(model, network, codec, tmp_path / "o")))
    before, special = codec.encode("the"), codec.special
    ids = torch.tensor([[special.cls, *before, special.mask, special.sep]])
    chances = hf.logits(network, ids, codec.size)[0, -2].softmax(-1)
    best = fill("the [MASK]")[0]
    assert best["token"] == chances.argmax()
    assert best["score"] == pytest.approx(chances.max().item(), 1e-4)
