"""The memory estimate, where it depends on which kernels run."""

from pathlib import Path

import pytest

import tiny
import treadle

OWN_EXPERTS = Path(__file__).parents[3] / "docs" / "examples" / "own_experts.py"
MOE = ["model=llama_moe", "model.width=256", "model.heads=4", "model.experts=8"]


def gradient_bytes(recipe, overrides, gpu):
    plan = treadle.check(recipe, [*overrides, "launcher.devices=1"], gpu=gpu).plan
    return plan["memory"]["gradients"]


@pytest.mark.parametrize(("expert_ffn", "saved"), [(256, 8 * 3 * 256 * 256 * 2), (264, 0)])
def test_hopper_saves_a_blocks_bf16_gradient_if_the_experts_fill_tiles(expert_ffn, saved):
    settings = [*MOE, f"model.expert_ffn={expert_ffn}"]
    older, hopper = (gradient_bytes(tiny.FILE, settings, gpu) for gpu in ("a100", "h100"))
    assert older - hopper == saved


def test_a_plugins_experts_save_nothing_on_hopper():
    older, hopper = (gradient_bytes(OWN_EXPERTS, [], gpu) for gpu in ("a100", "h100"))
    assert older == hopper


@pytest.mark.parametrize(
    ("settings", "casts_once"),
    [
        ("", True),
        ("strategy=ddp launcher.devices=2", True),
        ("train.precision=bf16", False),
        ("train.compile=false", False),
        ("train.micro_batch=2", False),  # The user has taken charge of memory.
        ("train.global_batch=2", False),  # One micro-batch casts once anyway.
        ("model.layers=12", False),
        # No step has both of the largest sizes.
        ("train.seq_len=1024 +train.phases.a={start:50%,seq_len:8192,global_batch:1}", True),
        ("train.global_batch=2 +train.phases.a={start:50%,seq_len:1024,global_batch:8}", False),
    ],
)
def test_weights_are_cast_to_fp8_once_where_that_costs_no_micro_batch(settings, casts_once):
    shape = "model=llama model.width=4096 model.heads=32 model.kv_heads=8 model.ffn=14336"
    run = "model.layers=8 train.precision=fp8 train.seq_len=8192 train.global_batch=64"
    overrides = f"{shape} {run} launcher.devices=1 {settings}".split()
    plan = treadle.check(tiny.FILE, overrides, gpu="h100-80gb").plan
    pinned = [*overrides, f"train.micro_batch={plan['micro_batch']}"]
    plain = treadle.check(tiny.FILE, pinned, gpu="h100-80gb").plan
    assert ("cast once" in plan["layout"]) == casts_once
    casts = 2 * 8 * 4096 * (6144 + 4096 + 3 * 14336)
    assert plan["memory"]["weights"] - plain["memory"]["weights"] == (casts if casts_once else 0)


def test_a_micro_batch_of_three_that_does_not_fit_is_advised_to_become_two():
    shape = "model=llama model.width=4096 model.heads=32 model.kv_heads=8 model.ffn=14336"
    run = "model.layers=12 train.seq_len=8192 train.global_batch=6 train.micro_batch=3"
    overrides = f"{shape} {run} launcher.devices=1".split()
    found = treadle.check(tiny.FILE, overrides, gpu="h100-80gb").findings
    assert [each.fix for each in found if each.key == "memory"] == ["train.micro_batch=2"]
