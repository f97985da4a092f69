"""Compiles our Triton kernels side by side, by running them on zeros while torch's compiler works.

Triton compiles a kernel at its first launch, which takes about a second, and a step has a dozen.
A rehearsal changes nothing but Triton's caches: it has tensors of its own, and draws no numbers.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from treadle.nn import Head, Root

_THREADS = 8
_RANDOM_BITS = ("seed", "factors")


@contextlib.contextmanager
def rehearsing(calls: Iterable[Callable[[], object]], device: torch.device) -> Iterator[None]:
    """Make `calls` in the background, and wait for them at the end, to have their memory back.

    Their errors are dropped. A real call that fails in the same way will say so.
    """

    def rehearse(call: Callable[[], object]) -> None:
        with contextlib.suppress(Exception), torch.no_grad():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            call()

    with ThreadPoolExecutor(_THREADS, thread_name_prefix="rehearsal") as threads:
        for call in calls:
            threads.submit(rehearse, call)
        yield


def operators_of(graph: fx.GraphModule) -> list[Callable[[], object]]:
    """A call for each use of one of our operators, in either pass, unless it takes indices."""
    parts = (part.graph for part in graph.modules() if isinstance(part, fx.GraphModule))
    calls: dict[str, Callable[[], object]] = {}
    for node in (node for part in parts for node in part.nodes):
        is_ours = getattr(node.target, "namespace", None) == "treadle"
        if is_ours and not _takes_indices(node):
            call = partial(_on_zeros, node.target, fx.map_arg((node.args, node.kwargs), _stand_in))
            calls[repr(call)] = call
    return list(calls.values())


def head_of(root: Root, dtype: torch.dtype, device: torch.device) -> Callable[[], object]:
    """A call of the loss on zeros, for a head that hasn't been divided."""
    layer, zeros = root.network.head_layer, partial(torch.zeros, dtype=dtype, device=device)

    def call() -> None:
        rows, width = layer.weight.shape
        head = Head(
            weight=zeros(rows, width),
            bias=None if layer.bias is None else zeros(rows),
            vocab_size=root.vocab_size,
            cap=root.network.structure.logit_cap,
            kernels=True,
        )
        targets = zeros(128, dtype=torch.long)
        head.cross_entropy(zeros(len(targets), width), targets, targets)

    return call


def _takes_indices(call: fx.Node) -> bool:
    """Zeros in their place could send a kernel out of bounds."""
    names = (argument.name for argument in call.target._schema.arguments)  # type: ignore[union-attr]
    nodes: list[fx.Node] = []
    for name, given in (dict(zip(names, call.args, strict=False)) | call.kwargs).items():
        if name not in _RANDOM_BITS:
            fx.map_arg(given, nodes.append)
    values = (node.meta.get("example_value") for node in nodes)
    return any(isinstance(value, Tensor) and not value.is_floating_point() for value in values)


def _stand_in(node: fx.Node) -> Any:
    """For a tensor, a function that makes an empty one of its layout."""
    value = node.meta.get("example_value")
    if not isinstance(value, Tensor):
        return value
    layout = (tuple(value.shape), value.stride())
    return partial(torch.empty_strided, *layout, dtype=value.dtype, device=value.device)


def _on_zeros(operator: Callable[..., Any], arguments: Any) -> None:
    args, kwargs = fx.node.map_aggregate(
        arguments, lambda each: each().zero_() if isinstance(each, partial) else each
    )
    operator(*args, **kwargs)
