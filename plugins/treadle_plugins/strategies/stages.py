"""How a pipeline cuts a network into stages."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from torch import nn

from treadle.nn import Experts, Network, Staged


def balanced(network: Network, count: int) -> tuple[int, ...]:
    """The number of blocks in each of `count` stages, so that they have about equal work."""
    blocks, head = flops(network)
    return even_spans(tuple(map(round, blocks)), round(head), count)


@functools.cache
def even_spans(blocks: tuple[int, ...], head: int, count: int) -> tuple[int, ...]:
    """Given the work of each block, and of the head, which goes with the last block.

    Of all cuts, it has the least sum of the stages' squared work. On a tie, the later stages get
    more blocks, as they keep fewer micro-batches' activations.
    """
    before = [0, *itertools.accumulate(blocks)]
    before[-1] += head
    # By the number of blocks that the stages so far cover: the least sum, and those stages' sizes.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}
    for stage in range(1, count + 1):
        best = {
            end: min(
                (total + (before[end] - before[start]) ** 2, (*sizes, end - start))
                for start, (total, sizes) in best.items()
                if start < end
            )
            for end in range(stage, len(blocks) - (count - stage) + 1)
        }
    return best[len(blocks)][1]


def flops(network: Network) -> tuple[list[float], float]:
    """For a token, of each block and of the head: 6 for each weight used, and attention's."""
    structure = network.structure
    blocks = [6 * _used_weights(network.get_submodule(name)) for name in structure.blocks]
    head = 6.0 * network.head_layer.weight.numel()
    attention = max(0.0, (structure.flops_per_token or 0) - sum(blocks) - head)
    return [block + attention / len(blocks) for block in blocks], head


def _used_weights(module: nn.Module) -> float:
    own = sum(parameter.numel() for parameter in module.parameters(recurse=False))
    used = own + sum(_used_weights(child) for child in module.children())
    return used * module.active / module.count if isinstance(module, Experts) else used


def outer_modules(network: Staged) -> tuple[list[str], list[str]]:
    """The modules with weights outside the blocks: the first stage's, and the last one's."""
    holders = [name for name, module in network.named_modules() if [*module.parameters(False)]]
    outer = [name for name in holders if not _is_within(name, network.structure.blocks)]
    first = [name for name in outer if _is_within(name, network.entry)]
    return first, [name for name in outer if name not in first]


def obstacles(network: Network) -> Iterator[str]:
    """What keeps a network from being cut, as the end of a sentence about it."""
    if not isinstance(network, Staged) or not hasattr(network, "entry"):
        yield "doesn't declare its stages: its network is no treadle.nn.Staged with an `entry`."
        return
    if type(network).forward is not Staged.forward:
        yield "has a `forward` of its own, which a pipeline would skip."
    blocks = network.structure.blocks
    for holder in outer_modules(network)[1]:
        if not holder or any(_is_within(name, [holder]) for name in (*blocks, *network.entry)):
            name, _ = next(network.get_submodule(holder).named_parameters(holder, recurse=False))
            yield f"keeps '{name}' in a module that spans stages. Give it a module of its own."
    homes: dict[int, str | None] = {}
    for name, parameter in network.named_parameters(remove_duplicate=False):
        home = next((block for block in blocks if name.startswith(f"{block}.")), None)
        if homes.setdefault(id(parameter), home) != home:
            yield f"shares '{name}' with a block. Only the two ends can share a weight."
        if parameter.ndim == 0:
            yield f"has the scalar parameter '{name}'. Give it shape (1,)."


def _is_within(name: str, modules: Sequence[str]) -> bool:
    return any(name == module or name.startswith(f"{module}.") for module in modules)
