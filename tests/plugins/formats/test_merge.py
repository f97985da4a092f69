"""`treadle merge`, against the same sums on whole tensors."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import hf_models
import tiny
from commands_here import treadle
from treadle.testing import run, sample_documents
from treadle_plugins.formats import merging
from treadle_plugins.tokenizers import BPE, Extended
from treadle_plugins.tokenizers.codec import JsonCodec

EMBEDDING = "model.embed_tokens.weight"


def saved(folder, seed, codec=hf_models.CODEC, dtype=torch.float32, kind="llama", **changes):
    model = hf_models.save(kind, folder, codec, **changes)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_()
    model.to(dtype).save_pretrained(folder)
    return hf_models.stored_tensors(folder)


@pytest.fixture(autouse=True)
def _in_small_parts(monkeypatch, tmp_path):
    monkeypatch.setattr(merging, "_VALUES_AT_ONCE", 1000)
    monkeypatch.chdir(tmp_path)


def test_a_weighted_mean_keeps_the_type_and_names_its_sources(tmp_path):
    a, b = (saved(tmp_path / name, seed, dtype=torch.bfloat16) for seed, name in enumerate("ab"))
    record = treadle("merge", "a", "b", "--weights", "3,1", "--out", "mean", "--json").json
    merged = transformers.AutoModelForCausalLM.from_pretrained("mean").state_dict()
    assert merged.keys() == a.keys()
    for name, tensor in merged.items():
        assert tensor.equal((0.75 * a[name].float() + 0.25 * b[name].float()).bfloat16())
    assert [(each["model"], each["weight"]) for each in record["models"]] == [
        ("a", 0.75),
        ("b", 0.25),
    ]
    assert (
        json.loads((tmp_path / "mean/treadle_merge.json").read_text())["models"] == record["models"]
    )


def test_losing_a_chat_template_is_a_warning_whose_advice_works(tmp_path):
    plain = hf_models.CODEC.definition
    config = {**plain.config, "chat_template": "{{ messages[0].content }}"}
    saved(tmp_path / "base", 0)
    saved(tmp_path / "chat", 1, JsonCodec(replace(plain, config=config)))
    assert "name the chat model first" in treadle("merge", "base", "chat", "--out", "lost").err
    assert "can't chat" not in treadle("merge", "chat", "base", "--out", "kept").err
    assert transformers.AutoTokenizer.from_pretrained("kept").chat_template


def test_a_chat_models_difference_goes_onto_an_extended_vocabulary(tmp_path):
    plain = BPE(vocab_size=300).build(sample_documents(20))
    config = {**plain.definition.config, "chat_template": "{{ messages[0].content }}<|sep|>"}
    chatty = JsonCodec(replace(plain.definition, config=config))
    base = saved(tmp_path / "base", 0, plain)
    chat = saved(tmp_path / "chat", 1, chatty, eos_token_id=plain.special.sep)
    extended = Extended(base=str(tmp_path / "base"), new_tokens=20).build(sample_documents(40))
    domain = saved(tmp_path / "domain", 2, extended)
    treadle(
        "merge", "domain", "--add", "chat", "--subtract", "base", "--scale", 0.5, "--out", "out"
    )

    for name, tensor in hf_models.stored_tensors(tmp_path / "out").items():
        expected = domain[name].clone()
        expected[: len(base[name])] += 0.5 * (chat[name] - base[name])
        torch.testing.assert_close(tensor, expected)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert len(tokenizer) == extended.size and tokenizer.chat_template == config["chat_template"]
    stops = transformers.GenerationConfig.from_pretrained("out").eos_token_id
    assert stops == [plain.special.sep, plain.special.end]


def test_rows_go_by_token_and_not_by_id(tmp_path):
    codecs = [BPE(vocab_size=300).build(sample_documents(40)[half::2]) for half in (0, 1)]
    a, b = (saved(tmp_path / n, ord(n), c)[EMBEDDING] for n, c in zip("ab", codecs, strict=True))
    treadle("merge", "a", "b", "--out", "out")
    merged, theirs = hf_models.stored_tensors(tmp_path / "out")[EMBEDDING], codecs[1].definition.ids
    ours = codecs[0].definition.ids
    assert ours.keys() != theirs.keys() and any(theirs.get(t, i) != i for t, i in ours.items())
    for token, index in ours.items():
        other = b[theirs[token]] if token in theirs else a[index]
        torch.testing.assert_close(merged[index], (a[index] + other) / 2)


def test_a_runs_checkpoints_are_averaged(tmp_path):
    folder = run(tiny.FILE, ["callbacks.checkpoint.every=5"])
    treadle("merge", f"{folder.path}:all", "--out", "out")
    first, last = (c.weights()("blocks.0.down.weight") for c in folder.checkpoints.list())
    merged = hf_models.stored_tensors(tmp_path / "out")["model.layers.0.mlp.down_proj.weight"]
    torch.testing.assert_close(merged, (first + last) / 2)


def test_bad_input_is_refused_and_leaves_nothing(tmp_path):
    saved(tmp_path / "a", 0)
    saved(tmp_path / "wide", 1, intermediate_size=64)
    saved(tmp_path / "deep", 1, num_hidden_layers=3)
    saved(tmp_path / "qwen", 1, kind="qwen3")
    before = sorted(tmp_path.iterdir())
    for arguments, cause in (
        ("a wide --out out", "model.layers.0.mlp.down_proj.weight has the shapes"),
        ("a deep --out out", "only deep has model.layers.2."),
        ("a qwen --out out", "model_type is llama and qwen3"),
        ("a ./absent --out out", "there is no folder ./absent"),
        ("a a --weights 1 --out out", "give 2 number(s)"),
        ("a a --weights 1,nan --out out", "give 2 number(s)"),
        ("a --add a --out out", "go together"),
        ("a --out out", "nothing to merge"),
        ("a a --out wide", "exists already"),
    ):
        assert cause in treadle("merge", *arguments.split(), expect=2).err
    assert sorted(tmp_path.iterdir()) == before
