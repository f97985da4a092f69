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
