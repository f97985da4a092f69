"""Chatting with, continuing and scoring a model that no run of ours trained."""

import io
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

import hf_models
from commands_here import treadle
from treadle_plugins.tokenizers.codec import JsonCodec
from treadle_tools.commands import generate
from treadle_tools.inference.generation import TextGenerator

TEMPLATE = (
    "{% for m in messages %}<|cls|>{{ m.role[0] }}{{ m.content }}<|sep|>{% endfor %}"
    "{% if add_generation_prompt %}<|cls|>a{% endif %}"
)
GREEDY = ["--temperature", 0, "--max-tokens", 8]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    definition, folder = hf_models.CODEC.definition, tmp_path_factory.mktemp("chatty")
    codec = JsonCodec(replace(definition, config={**definition.config, "chat_template": TEMPLATE}))
    return folder, hf_models.save("llama", folder, codec, max_position_embeddings=64)


def typed(monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.StringIO(text))


def test_replies_are_transformers_with_the_history_and_the_system_prompt(chatty, monkeypatch):
    folder, theirs = chatty
    typed(monkeypatch, "Hi\n\nMore\n/new\nHi\n")
    said = treadle("chat", folder, "--system", "Be", *GREEDY, "--json").json["messages"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for turn in (1, 3):
        history = [{"role": "system", "content": "Be"}, *said[:turn]]
        ids = tokenizer.apply_chat_template(
            history, add_generation_prompt=True, return_tensors="pt"
        )
        stops = [hf_models.CODEC.special.sep, hf_models.CODEC.special.end]
        written = theirs.generate(**ids, max_new_tokens=8, do_sample=False, eos_token_id=stops)
        reply = written[0, ids["input_ids"].shape[1] :].tolist()
        assert said[turn]["content"] == hf_models.CODEC.decode(reply)
    assert said[4:] == said[:2]


def test_a_full_context_forgets_the_oldest_turns(chatty, monkeypatch):
    typed(monkeypatch, f"{'a' * 30}\n{'b' * 30}\n{'c' * 70}\n")
    said = treadle("chat", chatty[0], *GREEDY, expect=2).err
    assert "2 early messages are forgotten" in said and "sees only 64" in said


def test_a_model_sends_no_control_codes_to_the_terminal(chatty, monkeypatch):
    monkeypatch.setattr(TextGenerator, "tokens", lambda *_: iter(b"\x1b[2J\ra\n"))
    typed(monkeypatch, "Hi\n")
    assert treadle("chat", chatty[0]).out == "\\x1b[2J\\x0da\n\n"
    assert treadle("generate", chatty[0]).out == "\x1b[2J\ra\n\n"  # A file gets the text itself.
    monkeypatch.setattr(
        generate, "sys", SimpleNamespace(stdout=SimpleNamespace(isatty=lambda: True))
    )
    assert treadle("generate", chatty[0]).out == "\\x1b[2J\\x0da\n\n"


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox"])
def test_a_folder_is_scored_as_transformers_scores_it(kind, tmp_path):
    theirs, text = hf_models.save(kind, tmp_path / "model"), "A wire, and a gate."
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": text}))
    found = treadle("eval", tmp_path / "model", "--data", tmp_path / "text.jsonl", "--json").json
    ids = torch.tensor([[*text.encode(), hf_models.CODEC.special.end]])
    assert found["loss"] == pytest.approx(theirs(ids, labels=ids).loss.item(), rel=1e-5)


def test_what_needs_a_run_or_a_template_says_so(tmp_path, monkeypatch):
    hf_models.save("llama", tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    for arguments, cause in (
        ("chat base", "no chat template"),
        ("eval base", "Name files with --data"),
        ("generate base --checkpoint best", "is no run"),
        ("generate base/misspelt", "is not a run folder"),
    ):
        assert cause in treadle(*arguments.split(), expect=2).err
