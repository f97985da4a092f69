"""Context parallelism, by the method of DeepSpeed Ulysses.

Each rank holds a part of every sequence. That suits all layers but attention, where a token needs
the others. So just before attention the ranks swap pieces (an all-to-all), and each then has the
whole sequence for some of the heads. Just after it they swap back.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from treadle.nn import Attention, Batch, Network
from treadle_plugins.strategies.collectives import Route, exchange
from treadle_plugins.strategies.mesh import Axis

_TOKENS, _HEADS = 1, 2


def apply(network: Network, axis: Axis) -> None:
    route = Route(axis)
    for module in network.modules():
        if isinstance(module, Attention):
            module.register_forward_pre_hook(partial(_to_heads, route))
            module.register_forward_hook(partial(_to_tokens, route))


def own_part(batch: Batch, axis: Axis) -> Batch:
    if axis.size == 1:
        return batch
    part = batch.map(lambda t: t.chunk(axis.size, 1)[axis.rank].contiguous() if t.ndim > 1 else t)
    return part.replace(segments=batch.segments)


def _to_heads(route: Route, _module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*(exchange(x, route, _HEADS, _TOKENS) for x in inputs[:3]), *inputs[3:])


def _to_tokens(route: Route, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return exchange(output, route, _TOKENS, _HEADS)
