"""Expert parallelism: a rank keeps some of each layer's experts, and the tokens come to them.

Rows reach `treadle.nn.Experts` sorted by expert, and so by the rank that holds it. One all-to-all
takes them there, and another brings the results back. The host must know how many rows go to each
rank, so it waits for the device once in each layer.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle.nn import Experts
from treadle_plugins.strategies.collectives import Route, send_rows
from treadle_plugins.strategies.mesh import Axis
from treadle_plugins.strategies.slots import Slot


def experts_in(module: nn.Module) -> list[Experts]:
    return [inner for inner in module.modules() if isinstance(inner, Experts)]


def apply(network: nn.Module, slots: Mapping[str, Slot], axis: Axis) -> None:
    inside = {module for experts in experts_in(network) for module in experts.modules()}
    for slot in slots.values():
        if not slot.is_buffer and slot.holders[0][0] in inside:
            slot.first_expert, count = axis.span(slot.shape[0])
            slot.set(slot.tensor.narrow(0, slot.first_expert, count).clone())
    for experts in experts_in(network):
        # The number of rows changes with each call, and compiled blocks have fixed shapes.
        forward = partial(_visit, experts.forward, Route(axis))
        experts.forward = torch.compiler.disable(forward)  # type: ignore[method-assign]


def _visit(
    forward: Callable[..., Tensor], route: Route, rows: Tensor, weights: Tensor, sizes: Tensor
) -> Tensor:
    # Both are (ranks, experts on a rank): the rows that go to each, and that come from each.
    leaving, one_each = sizes.view(route.size, -1), [1] * route.size
    arriving = send_rows(leaving, route, one_each, one_each)
    sent, received = torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()
    rows = send_rows(rows, route, sent, received)
    weights = send_rows(weights, route, sent, received)

    # Each expert also gets a row of zeros, whose result is dropped. So a rank that is sent nothing
    # still runs its experts, and takes part in their backward pass's collectives.
    own = torch.arange(arriving.shape[1], device=sizes.device)
    rows, weights = (
        functional.pad(rows, (0, 0, 0, len(own))),
        functional.pad(weights, (0, len(own))),
    )
    expert = own.repeat(route.size).repeat_interleave(arriving.flatten(), output_size=sum(received))
    order = torch.cat([expert, own]).argsort(stable=True)
    results = forward(rows.index_select(0, order), weights[order], arriving.sum(0) + 1)
    as_they_came = results.index_select(0, order.argsort()[: len(expert)])
    return send_rows(as_they_came, route, received, sent)
