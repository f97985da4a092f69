"""Tensor and sequence parallelism, from the plan that a network declares.

Modules keep plain, smaller tensors, and hooks move activations between ranks. So whatever works on
one device (compilation, FP8, the tuned matmuls, FSDP2) works on the pieces. A parameter that isn't
divided sees different tokens or heads on each rank, so its gradients are summed afterwards.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle import Refused
from treadle.nn import Root, VocabularySplit
from treadle_plugins.strategies.collectives import Route, gather_sequence, scatter_sequence
from treadle_plugins.strategies.mesh import Axis
from treadle_plugins.strategies.slots import Slot, slot_at

_NEEDS: dict[str | None, type] = {
    "embedding": nn.Embedding,
    "colwise": nn.Linear,
    "rowwise": nn.Linear,
}


def apply(root: Root, slots: dict[str, Slot], axis: Axis) -> None:
    network, route = root.network, Route(axis)
    structure, head = network.structure, network.head_layer

    def divide(module: nn.Module, attribute: str, dim: int) -> int:
        if getattr(module, attribute, None) is None:
            return 0
        slot = slot_at(slots, module, attribute)
        start, size = axis.span(slot.shape[dim])
        if slot.tp_cut is None:
            slot.tp_cut = (dim, start)
            slot.set(slot.tensor.narrow(dim, start, size).clone())
        return start

    for pattern in structure.tp:
        if not any(structure.match({pattern: True}, name) for name, _ in network.named_modules()):
            raise Refused(f"model: its TP plan has '{pattern}', which matches no module.")
    for name, module in list(network.named_modules()):
        style = structure.match(structure.tp, name)
        if style in _NEEDS and _NEEDS[style] not in type(module).__mro__:
            needed = _NEEDS[style].__name__
            raise Refused(f"model: its TP plan makes '{name}' {style}, but it is no {needed}.")
        if style == "embedding":
            module.forward = partial(_embed, module, divide(module, "weight", 0), route)
        elif style == "sequence":
            module.register_forward_pre_hook(partial(_own_part, route))
        elif style == "colwise":
            divide(module, "weight", 0)
            divide(module, "bias", 0)
            module.register_forward_pre_hook(partial(_gather_input, route))
        elif style == "rowwise":
            divide(module, "weight", 1)
            _add_bias_late(module, slots)
            module.register_forward_hook(partial(_scatter_output, route))

    for name, dim in structure.tp_cuts.items():
        holder, _, attribute = name.rpartition(".")
        divide(network.get_submodule(holder), attribute, dim)
    divide(head, "bias", 0)
    assert axis.group is not None
    root.split = VocabularySplit(axis.group, divide(head, "weight", 0))
    root.gather = partial(gather_sequence, route=route)


def _add_bias_late(module: nn.Module, slots: dict[str, Slot]) -> None:
    """After the ranks' products are summed, or it would be added once for each."""
    bias: Any = module.bias
    if bias is not None:
        slot_at(slots, module, "bias").holders = [(module, "late_bias")]
    module.register_parameter("bias", None)
    module.register_parameter("late_bias", bias)


def _embed(module: nn.Embedding, start: int, route: Route, tokens: Tensor) -> Tensor:
    here = (tokens >= start) & (tokens < start + len(module.weight))
    rows = type(module).forward(module, torch.where(here, tokens - start, 0))
    return scatter_sequence(rows * here[..., None], route)


def _own_part(route: Route, _module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (inputs[0].chunk(route.size, dim=1)[route.rank], *inputs[1:])


def _gather_input(route: Route, _module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (gather_sequence(inputs[0], route),)


def _scatter_output(route: Route, module: Any, _inputs: object, output: Tensor) -> Tensor:
    output = scatter_sequence(output, route)
    return output if module.late_bias is None else output + module.late_bias
