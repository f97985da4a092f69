"""What each rank of a pipeline holds, for the estimate of memory."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from treadle.contracts.strategy import Layout

if TYPE_CHECKING:
    from treadle.plan.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Part:
    """What one rank runs. Without a pipeline, that is the whole network."""

    module: nn.Module
    blocks: list[nn.Module]
    has_head: bool = True
    in_flight: float = 1
    """The most micro-batches that have run forward through `blocks`, and not yet backward."""
    buffers: int = 0
    """For the hidden states and gradients that it receives. Each micro-batch has its own."""


def whole(plan: Plan) -> Part:
    network = plan.network
    return Part(module=network, blocks=[network.get_submodule(n) for n in network.structure.blocks])


def parts(plan: Plan, micro_batch: int) -> list[Part]:
    """One for each rank of a pipeline."""
    layout, network, everything = plan.layout, plan.network, whole(plan)
    if layout.stages == 1:
        return [everything]
    passes = layout.passes(math.ceil(plan.rank_batch / micro_batch))
    sizes = (
        layout.stage_blocks or [math.ceil(len(everything.blocks) / layout.stages)] * layout.stages
    )
    spans = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    found = []
    for rank in range(layout.stages):
        is_first, is_last = rank == 0, rank == layout.stages - 1
        blocks = [b for a, z in spans[rank :: layout.stages] for b in everything.blocks[a:z]]
        held = nn.ModuleList(blocks)
        if is_first:
            held.extend(network.get_submodule(name) for name in getattr(network, "entry", ()))
        if is_last:
            held.append(network.head_layer)
        part = Part(
            module=held,
            blocks=blocks,
            has_head=is_last,
            in_flight=_in_flight(layout, rank, passes),
            buffers=passes * (2 * layout.interleave - is_first - is_last),
        )
        found.append(part)
    return found


def _in_flight(layout: Layout, rank: int, passes: int) -> float:
    """A schedule warms up with forward passes alone, and then alternates with backward ones.

    1F1B warms up with one for each later rank. Interleaved, each pass covers one of a rank's
    stages: it warms up with two for each later rank, and a round for each stage but the last.
    """
    later, stages = layout.stages - 1 - rank, layout.interleave
    if stages == 1:
        return min(passes, later + 1)
    round_size = passes // (passes // layout.stages)
    return min(passes, (2 * later + (stages - 1) * round_size + 1) / stages)
