"""Every layout against one process."""

import functools

import pytest

import tiny
from treadle.testing import run

MODELS = {
    "llama": [],
    "gpt": ["model=gpt", "model.layers=2", "model.width=32", "model.heads=4"],
    "llama-untied": ["model.tied=false"],
    "llama-masked": ["objective.mask_documents=true"],
    "llama-3-heads": [
        "model.width=48",
        "model.ffn=96",
        "model.heads=6",
        "model.kv_heads=3",
        "train.seq_len=18",
    ],
    "llama-muon": ["optimizer=muon"],
}
LAYOUTS = {
    "ddp2": ["launcher.devices=2", "strategy=ddp"],
    "fsdp2": ["launcher.devices=2", "strategy=fsdp2"],
    "fsdp3": ["launcher.devices=3", "strategy=fsdp2"],
    "hsdp2x2": ["launcher.devices=4", "strategy=fsdp2", "strategy.replicas=2"],
    "tp2": ["launcher.devices=2", "strategy=tp"],
    "fsdp2xtp2": ["launcher.devices=4", "strategy=fsdp2", "strategy.tp=2"],
    "cp2": ["launcher.devices=2", "strategy=fsdp2", "strategy.cp=2"],
}
# No number of ranks here divides 7, and micro-batches of 3 are padded too.
UNEVEN = ["train.global_batch=7", "train.micro_batch=3", "+callbacks.samples=samples"]
UNEVEN += ["callbacks.samples.max_tokens=4", "callbacks.samples.temperature=0"]


@functools.cache
def one_process(model):
    return run(tiny.FILE, [*MODELS[model], *UNEVEN, "train.micro_batch=7", "run.name=one"])


def assert_matches_one_process(model, overrides, tolerance=1e-5):
    expected, got = one_process(model), run(tiny.FILE, [*MODELS[model], *UNEVEN, *overrides])
    for name, count in (("train/loss", 10), ("train/grad_norm", 10), ("val/loss", 3)):
        assert len(tiny.series(got, name)) == count
        assert tiny.series(got, name) == pytest.approx(tiny.series(expected, name), rel=tolerance)
    assert got.texts() == expected.texts()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", ["llama", "gpt"])
def test_layout_matches_one_process(model, layout):
    assert_matches_one_process(model, LAYOUTS[layout])


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("llama", ["strategy=fsdp2"]),
        ("llama", [*LAYOUTS["fsdp3"], "strategy.offload=true", "train.recompute=full"]),
        ("llama-untied", [*LAYOUTS["fsdp2xtp2"], "train.recompute=selective"]),
        ("llama-masked", LAYOUTS["cp2"]),
        ("llama-3-heads", ["launcher.devices=3", "strategy=tp"]),
        ("llama-muon", LAYOUTS["fsdp2xtp2"]),
        ("gpt", [*LAYOUTS["fsdp2xtp2"], "strategy.cp=2", "strategy.reshard=false"]),
        ("gpt", [*LAYOUTS["ddp2"], "train.recompute=full"]),
        ("llama", [*LAYOUTS["hsdp2x2"], "strategy.sum_once=true", "train.micro_batch=1"]),
    ],
)
def test_options_match_one_process(model, overrides):
    assert_matches_one_process(model, overrides)
