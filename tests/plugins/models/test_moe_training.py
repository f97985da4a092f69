"""Training `llama_moe`: its balancing depends on neither the layout nor the micro-batch."""

import functools

import pytest
import torch

import tiny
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
