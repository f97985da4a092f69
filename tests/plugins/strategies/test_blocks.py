"""What a block keeps for its backward pass."""

import functools

import pytest
import torch

import tiny
from treadle import Config, Plan
from treadle_plugins.strategies import blocks
from treadle_tools.preflight.memory import saved_per_token

SEQUENCES, TOKENS, WIDTH = 3, 11, 128


def kept_and_estimated(model, recompute, compiled, monkeypatch):
    """Values for each token: in the tensors that autograd holds, and by preflight's estimate."""
    # The partitioner decides what is kept, so no kernels need to be built.
    partitioned = functools.partial(torch.compile, backend="aot_eager_decomp_partition")
    monkeypatch.setattr(torch, "compile", partitioned)
    torch.compiler.reset()
    shape = [f"model={model}", "model.layers=1", f"model.width={WIDTH}", "model.heads=2"]
    plan = Plan.of(Config.resolve(tiny.FILE, [*shape, f"train.compile={compiled}"]))
    block = plan.build_network().blocks[0].to_empty(device="cpu")
    blocks.wrap(block, recompute, compiled)
    sizes = {}

    def note(tensor):
        if (size := tensor.untyped_storage().nbytes() // 4) % (SEQUENCES * TOKENS) == 0:
            sizes[tensor.untyped_storage().data_ptr()] = size // (SEQUENCES * TOKENS)
        return tensor

    angles = [torch.ones(1, TOKENS, WIDTH // 4)] * 2 if model == "llama" else []
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(torch.randn(SEQUENCES, TOKENS, WIDTH, requires_grad=True), *angles, None)
    return sum(sizes.values()), saved_per_token(block, plan, recompute)


@pytest.mark.parametrize("compiled", [False, True])
def test_full_recomputation_keeps_only_the_input(compiled, monkeypatch):
    assert kept_and_estimated("gpt", "full", compiled, monkeypatch) == (WIDTH, WIDTH)


@pytest.mark.parametrize("model", ["gpt", "llama"])
def test_selective_recomputation_keeps_what_preflight_expects(model, monkeypatch):
    kept, estimated = kept_and_estimated(model, "selective", True, monkeypatch)
    assert estimated == pytest.approx(kept, rel=0.01)
