"""The backends that compile a block with our kernels: torch's own, with a rehearsal and a cache."""

from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, fx

from treadle_plugins.strategies import rehearsal

_FIXED_PACKAGES = ("torch", "_operator", "builtins", "math")


def inductor(graph: fx.GraphModule, inputs: list[Any], **options: Any) -> Callable[..., Any]:
    devices = (each.device for each in inputs if isinstance(each, Tensor))
    caching = {"autograd_cache_allow_custom_autograd_functions": shows_both_passes(graph)}
    with (
        rehearsal.rehearsing(rehearsal.operators_of(graph), next(devices, torch.device("cpu"))),
        torch._functorch.config.patch(caching),
    ):
        return torch._dynamo.lookup_backend("inductor")(graph, inputs, **options)


def inductor_with_cuda_graphs(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Only for training. Validation is too short to gain, and generation's shapes vary."""
    return inductor(graph, inputs, config_patches={"triton.cudagraphs": torch.is_grad_enabled()})


def shows_both_passes(graph: fx.GraphModule) -> bool:
    """Whether the graph is a safe key for caching both of its passes, which speeds up a restart.

    It holds the code of each `autograd.Function`. But it only names a function that was let in
    untraced, or an operator with a backward pass of its own, so an edit to those would go unseen.
    """
    for name, part in graph.named_modules():
        in_function = name.rpartition(".")[2].startswith(("fwd_body", "bwd_body"))
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            if node.op != "call_function":
                continue
            if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
                if not in_function and not str(node.target).startswith("aten."):
                    return False
            elif str(node.target.__module__).split(".")[0] not in _FIXED_PACKAGES:
                return False
    return True
