"""A chain's mistakes, before any step runs, and the assistant recipes."""

import json
import shutil
from types import SimpleNamespace

import pytest
import transformers

import chats
import forked
import hf_models
import tiny
import tiny_chain
import treadle
from commands_here import treadle as command
from treadle import Chain, Refused
from treadle_tools.chains.resolved import resolve


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny_chain.write_inputs(tmp_path)


@pytest.fixture
def pair(inputs, tmp_path):
    """Inputs for the assistant recipes, with a base model and a chat model of its shape."""
    hf_models.save("llama", tmp_path / "base", chats.codec_with(None))
    codec = chats.codec_with()
    hf_models.save("llama", tmp_path / "chat", codec, eos_token_id=codec.size - 1)
    return ["base=base", "instruct=chat", "corpus=text.jsonl", "questions=chats.jsonl"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tnue.optimizer.lr=1", "Did you mean 'tune'?"),
        ("tune.optimizer.lrr=1", "tune.optimizer.lrr: AdamW has no setting"),
        ("tune=3", "tune is a step, not a key"),
        ("~chats", "chats is required"),
        ("~second", "mean: it needs the step second"),
        ("mean.models=first,secnod", "Did you mean 'second'?"),
        ("mean.models=first,tune", "mean: it needs the step tune"),
        ("mean.models=first,second:7", "none of second, second:best, second:all"),
        ("mean.models=first,./absent", "absent is not a run folder"),
        ("mean.weights=1", "mean.weights: give one for each model"),
        ("mean.weights=1,-1", "mean.weights: [1, -1] is not valid"),
        ("mean.add=first", "add and subtract go together"),
        ("second.model.width=64", "second.model: it differs from that of first"),
        ("tune.model.layers=3", "tune.model: it differs from that of mean"),
        ("tune.model=gpt", "tune.model: it is of another kind"),
        ("tune.tokenizer=bpe", "tune.tokenizer: that comes from the step mean"),
        ("tune.run.dir=elsewhere", "a step lies in its chain's folder"),
        ("tune.data.reply=Answer", "tune.data.prompt=NAME"),
        ("tune.launcher=slurm", "either all steps go to one scheduler or none"),
        ("chats=absent.jsonl", "tune.data.paths"),
        ("measure.held_out=mean", "'mean' is no earlier training step"),
        ("tune.data.split=90,10", "as in tune.data.split=80,10,10"),
        ("measure.tasks=./absent.jsonl", "absent.jsonl"),
        ("measure.task.shots=5", "measure.task.shots: no task here"),
        ("measure.train.precison=bf16", "measure.train.precison"),
        ("ship.model=measure", "the step measure gives no model"),
        ("ship.format=peft", "ship.format: tune can be written as gguf, not peft"),
        ("first.model=gpt", "this is a 'gpt' model"),
        ("run.dir=.", "is not a chain's folder"),
    ],
)
def test_a_mistake_in_any_step_stops_the_first(inputs, tmp_path, override, message):
    refused = command("train", tiny_chain.FILE, *inputs, override, expect=2)
    assert message in refused.err
    assert not (tmp_path / "runs").exists()


def test_models_that_cannot_be_merged_are_refused_with_the_tensor(pair, tmp_path):
    hf_models.save("llama", tmp_path / "chat", chats.codec_with(), intermediate_size=64)
    [error] = treadle.check("smollm2_assistant", pair).errors
    assert error.key == "restore" and "can't be merged: blocks.0." in error.message


def test_the_last_override_wins_whether_or_not_it_names_a_step():
    chain = Chain(a=tiny.recipe, b=Chain.Train(tiny.recipe, start="a"))
    chain = chain.override("a.optimizer.lr=0.5", "optimizer.lr=0.25", {"b.run.seed": 3})

    def settings(*overrides):
        configs = [link.config for link in resolve(chain, overrides).runs]
        return [(each.tree["optimizer"]["lr"], each.run.seed) for each in configs]

    assert settings() == [(0.25, 0), (0.25, 3)]
    assert settings("run.seed=7", "b.optimizer.lr=0.125") == [(0.25, 7), (0.125, 7)]
    a, b = (link.config for link in resolve(chain, ["run.remote=s3://bucket/x/"]).runs)
    assert [a.run.remote, b.run.remote] == [f"s3://bucket/x/{c.dir.name}" for c in (a, b)]


def test_commands_for_one_run_say_that_it_is_a_chain(pair):
    assert "is a chain" in command("prepare", "smollm2_assistant", expect=2).err
    shown = command("show", "smollm2_assistant", *pair, "--json").json["steps"]
    assert shown["tune"]["model"]["pretrained"] == f"{shown['restore']['dir']}/result"
    with pytest.raises(Refused, match="Chain takes steps by name"):
        Chain(tiny.recipe)


def test_raw_text_alone_is_a_warning_only_for_a_chat_model(pair, tmp_path):
    hf_models.save("llama", tmp_path / "base_with_template", chats.codec_with())

    def warns(model, *more):
        overrides = [f"model.pretrained={model}", f"tokenizer.base={model}", *more]
        found = treadle.check("smollm2_dapt", overrides).warnings
        return any("smollm2_assistant" in finding.message for finding in found)

    assert warns("chat", "data.paths=text.jsonl")
    assert not warns("chat", "data=chat", "data.paths=chats.jsonl")
    assert not warns("base", "data.paths=text.jsonl")
    assert not warns("base_with_template", "data.paths=text.jsonl")


def test_the_8b_chain_passes_for_four_h100s(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**44))
    config = transformers.LlamaConfig(
        vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8,
        max_position_embeddings=131_072, rope_theta=500_000.0,
        rope_scaling={**hf_models.LLAMA3_ROPE, "original_max_position_embeddings": 8192},
    )  # fmt: skip
    for name in ("base", "chat"):
        shutil.rmtree(tmp_path / name)
        config.save_pretrained(tmp_path / name)
    result = treadle.check("llama31_8b_assistant", pair, gpu="h100-80gb")
    assert result.ok, result
    assert not [finding for finding in result.findings if finding.key.endswith("memory")]
    for name in ("adapt", "tune"):
        plan = result.plan["chain"][name]["plan"]
        assert plan["parameters"] >= 8_030_261_248
        assert (plan["devices"], plan["layout"]) == (4, "fsdp2 (shards=4)")


def test_one_command_goes_from_a_corpus_and_questions_to_a_gguf_that_can_chat(pair, tmp_path):
    short = ["train.steps=2", "train.seq_len=96", "adapt.tokenizer.new_tokens=10"]
    short += ["adapt.data.sources.domain.split=80,10,10", "~callbacks.wandb", "run.dir=made"]
    replay = ["general=text.jsonl", "chats=chats.jsonl"]
    done = forked.finish("train", "smollm2_assistant", *pair, *replay, *short)
    assert "treadle chat made/tune" in done.output
    measured = json.loads((tmp_path / "made/measure/results.json").read_text())["held_out"]
    assert list(measured) == ["adapt/domain", "tune/chats", "tune/questions"]
    fields = pytest.importorskip("gguf").GGUFReader(tmp_path / "made/ship/model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == chats.TURNS
    assert len(fields["tokenizer.ggml.tokens"].data) == chats.codec_with().size + 10
