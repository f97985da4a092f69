"""What a block keeps for its backward pass."""

import functools

import pytest
import torch

from treadle_plugins.models.gpt_network import Block, GPTShape
from treadle_plugins.strategies import blocks


@pytest.mark.parametrize("compiled", [False, True])
def test_full_recomputation_keeps_only_the_input(compiled, monkeypatch):
    # The partitioner decides what is kept, so no kernels need to be built.
    partitioned = functools.partial(torch.compile, backend="aot_eager_decomp_partition")
    monkeypatch.setattr(torch, "compile", partitioned)
    block = Block(GPTShape(vocab_size=1, layers=1, width=64, heads=2, ffn=256, positions=10))
    blocks.wrap(block, "full", compiled)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape), lambda _: None):
        block(torch.randn(3, 10, 64, requires_grad=True), None)
    assert [shape for shape in kept if shape[0] in (3, 30)] == [(3, 10, 64)]
