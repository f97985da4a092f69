"""The recipes hold their published values, and the small ones run to an export."""

import json
import random

import pytest
import torch
import transformers

import hf_models as hf
import tiny
from treadle import Config, Plan


def parameters(plan, vocab_size):
    with torch.device("meta"):
        network = plan.model.build(vocab_size, plan.train.seq_len)
    network.tie()
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize(
    ("name", "billions", "lr", "tp"), [("gpt3_5b", 5.05, 1.6e-4, 1), ("gpt3_20b", 20.26, 1.4e-4, 2)]
)
def test_gpt3(name, billions, lr, tp):
    plan = Plan.of(Config.resolve(name))
    assert parameters(plan, 50_257) / 1e9 == pytest.approx(billions, abs=0.01)
    assert (plan.optimizer.lr, plan.strategy.tp, plan.step_tokens) == (lr, tp, 2048 * 2048)
    factors = [plan.schedule.factor(step, plan.steps) for step in (115, 62_000, 62_501, 75_000)]
    assert factors[1] > factors[2]
    assert [factors[0], *factors[2:]] == pytest.approx([1, 0.1, 0.1])


def test_llama_1b():
    plan = Plan.of(Config.resolve("llama_1b"))
    count = parameters(plan, plan.vocab_size)
    assert count / 1e9 == pytest.approx(1.07, abs=0.01)
    assert plan.train.tokens / count == pytest.approx(20, abs=1)


def test_llama31_8b_dapt_from_a_config_alone(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8,
        max_position_embeddings=131_072, rope_theta=500_000.0,
        rope_scaling={**hf.LLAMA3_ROPE, "original_max_position_embeddings": 8192},
    )  # fmt: skip
    config.save_pretrained(tmp_path)
    plan = Plan.of(Config.resolve("llama31_8b_dapt", [f"model.pretrained={tmp_path}"]))
    assert parameters(plan, 128_256) == 8_030_261_248
    assert plan.optimizer.lr * plan.schedule.factor(100, plan.steps) == pytest.approx(1e-6)
    assert (plan.launcher.devices, plan.eval_every, plan.train.seq_len) == (4, 50, 1024)


def test_one_command_goes_from_text_to_a_model_that_transformers_loads(tmp_path):
    hf.save("llama", tmp_path / "base")
    rng, words = random.Random(0), ["wire", "clock", "reset", "assign", "module"]
    rows = ({"text": " ".join(rng.choices(words, k=30))} for _ in range(200))
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    overrides = ["model.pretrained=base", "tokenizer.base=base", "tokenizer.new_tokens=10"]
    overrides += ["data.paths=corpus.jsonl", "train.steps=5", "run.dir=run", "~callbacks.wandb"]
    done = tiny.treadle("train", "smollm2_dapt", *overrides, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "261 tokens kept, 0 moved, 10 added" in done.stderr
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "export")
    assert model.lm_head.weight.shape == (271, 32)
