"""Traces on a CPU what compiled training on a GPU does with windows and caps.

python tests/benchmarks/traced_windows.py

Each block must trace whole, forward and backward, through FlexAttention, and blocks of one kind
must share a graph. The graphs are then run as they are: no GPU kernel is made.
"""

from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import flex_attention

from treadle.nn import Attention, Batch
from treadle_plugins.models import Gemma, Llama
from treadle_plugins.strategies import blocks

SIZES = {"width": 64, "heads": 4, "kv_heads": 2, "window": 40}
# The model, its recomputation, and its kinds of block that have a window or a cap.
CASES = {
    "gemma2": (Gemma(version=2, layers=4, **SIZES), "selective", 2),
    "gemma3": (Gemma(version=3, layers=6, **SIZES), "full", 1),
    "llama": (Llama(layers=2, yarn=4.0, original_positions=64, **SIZES), "none", 1),
}


def results(network, batch):
    hidden = network(batch).hidden
    return [hidden, *torch.autograd.grad(hidden.sin().sum(), list(network.parameters()))]


def trace(model, recompute):
    """The backward graphs with FlexAttention, and the largest difference from a dense mask."""
    torch.compiler.reset()
    torch.manual_seed(0)
    network, graphs = model.build(256, 256), []
    network.tie()
    for parameter in network.parameters():
        parameter.data.normal_(0, 0.2)
    batch = Batch.of_tokens(torch.randint(256, (1, 256))).replace(seq_len=256)
    expected = results(network, batch)

    def note(graph, _inputs):
        if "flex_attention_backward" in graph.code:
            graphs.append(graph)
        return make_boxed_func(graph)

    for module in network.modules():
        if isinstance(module, Attention):
            module.sparse = True
    real_compile, backend = torch.compile, aot_autograd(fw_compiler=note)

    def whole(function, **_):
        return real_compile(function, backend=backend, dynamic=False, fullgraph=True)

    with mock.patch("torch.compile", whole):
        for block in network.blocks:
            blocks.wrap(block, recompute, compiled=True)
        results(network, batch)
        pairs = zip(results(network, batch), expected, strict=True)
    return len(graphs), max(((a - b).norm() / b.norm()).item() for a, b in pairs)


def main():
    flex_attention._validate_device = lambda *_: None  # It has no backward kernel for CPUs.
    print(f"torch {torch.__version__}")
    for name, (model, recompute, kinds) in CASES.items():
        graphs, difference = trace(model, recompute)
        print(
            f"{name}: {graphs} graph(s), states and gradients within {difference:.1e}", flush=True
        )
        assert graphs == kinds and difference < 1e-4


if __name__ == "__main__":
    main()
