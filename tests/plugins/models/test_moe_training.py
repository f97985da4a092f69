"""Training `llama_moe`: on any layout, after a stop, under LoRA and in FP8."""

import functools

import peft
import pytest
import torch
import transformers

import adapted
import hf_models as hf
import tiny
import treadle
from resuming import Subject
from treadle.testing import run

SMALL = ["model=llama_moe", "model.layers=2", "model.width=32", "model.heads=4", "model.kv_heads=2"]
MODELS = {
    "loss": [*SMALL, "model.balance_weight=0.5"],
    "bias": [*SMALL, "model.balance=bias", "model.bias_rate=0.01", "model.shared=1"],
    "muon": [*SMALL, "model.dense_layers=1", "optimizer=muon"],
}
# No number of ranks here divides 7, and micro-batches of 3 are padded too.
UNEVEN = ["train.global_batch=7", "train.micro_batch=3", "train.steps=6"]
TWO = "launcher.devices=2"


@functools.cache
def one_process(model):
    return run(tiny.FILE, [*MODELS[model], *UNEVEN, "train.micro_batch=7", "run.name=one"])


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("loss", [TWO, "strategy=ddp", "train.recompute=full"]),
        ("loss", [TWO, "strategy=fsdp2", "strategy.cp=2"]),
        ("loss", [TWO, "strategy=tp"]),
        ("bias", [TWO, "strategy=ddp", "train.recompute=selective"]),
        ("bias", ["launcher.devices=4", "strategy=fsdp2", "strategy.tp=2"]),
        ("muon", ["launcher.devices=3", "strategy=fsdp2"]),
    ],
)
def test_layouts_match_one_process(model, layout):
    expected, got = one_process(model), run(tiny.FILE, [*MODELS[model], *UNEVEN, *layout])
    names = ["train/loss", "train/grad_norm", "val/loss", "train/load_max/1", "train/load_min/1"]
    names += ["train/router_entropy/1", *([] if model == "bias" else ["train/balance_loss"])]
    for name in names:
        ours, theirs = tiny.series(got, name), tiny.series(expected, name)
        print(name, max(abs(a - b) / (b or 1) for a, b in zip(ours, theirs, strict=True)))
        assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = tiny.final_weights(got), tiny.final_weights(expected)
    for name in ("blocks.1.router.bias", "blocks.1.router.load"):
        assert torch.equal(ours[name], theirs[name])
    assert ours["blocks.1.router.bias"].any() == (model == "bias")


def test_a_resumed_run_is_identical_with_experts_that_get_no_tokens(tmp_path):
    settings = [*MODELS["loss"], "model.experts=12", "train.global_batch=1", "train.seq_len=4"]
    whole, resumed = Subject(tmp_path / "whole/run"), Subject(tmp_path / "resumed/run")
    whole.train(*settings)
    resumed.stop_at(5, *settings)
    resumed.train(*settings)
    resumed.assert_identical_to(whole)
    assert not any(tiny.series(whole, "train/load_min/0"))
    assert all(tensor.isfinite().all() for tensor in tiny.final_weights(whole).values())


@pytest.mark.gpu
def test_fp8_follows_bf16(tmp_path):
    settings = ["train", tiny.FILE, *MODELS["bias"], "model.width=128", "train.seq_len=128"]
    losses = []
    for precision in ("bf16", "fp8"):
        folder = Subject(tmp_path / precision)
        ended = tiny.treadle(*settings, f"train.precision={precision}", f"run.dir={folder.path}")
        assert ended.returncode == 0, ended.stderr
        losses.append(tiny.series(folder, "train/loss"))
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_lora_is_exported_merged_and_for_peft(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(hf.FAMILIES, "qwen3_moe", hf.FAMILIES["qwen3"])
    sizes = {"num_experts": 12, "moe_intermediate_size": 16} if kind == "qwen3_moe" else {}
    tuned = adapted.train(*adapted.pretrained(tmp_path, kind, "llama_moe", **sizes), *adapted.LORA)
    expected = adapted.last_logits(tuned)
    assert not torch.allclose(expected, adapted.last_logits(tuned, "start"), atol=1e-2)
    treadle.export(tuned, tmp_path / "merged")
    treadle.export(tuned, tmp_path / "peft", format="peft")
    for model in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft"),
    ):
        with torch.no_grad():
            adapted.assert_close(
                model(adapted.tokens_of(expected.shape[1])).logits[:, -1], expected
            )
