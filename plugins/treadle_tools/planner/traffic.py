"""The bytes that a rank sends in a training step, as a mean over the ranks.

Among n ranks, and for a tensor of B bytes when it is whole, each rank sends:

    all-gather, reduce-scatter    B (n - 1) / n
    all-reduce                    twice that
    all-to-all                    (n - 1) / n of what it holds

Tokens are taken to be spread evenly over the experts. What an optimizer or a teacher sends is not
counted, and neither are the few numbers that make up the metrics.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from treadle.contracts.strategy import Layout
from treadle_tools.planner.workload import Parameters, Workload

RECOMPUTE = ("none", "selective", "full")
_FP32 = 4


@dataclass(frozen=True, kw_only=True)
class Step:
    """One way to run a step."""

    layout: Layout
    recompute: str
    passes: int
    """The micro-batches that each rank runs."""
    tokens: int
    """In each of them, before `tp` or `cp` divides it."""


@dataclass(frozen=True)
class Flow:
    """What a rank sends within one group, whose `ranks` are numbered `stride` apart."""

    kind: Literal["shards", "replicas", "tp", "cp", "ep", "pp"]
    bytes: float
    ranks: int
    stride: int


def flows(work: Workload, step: Step) -> list[Flow]:
    found = [*_of_weights(work, step), *_of_activations(work, step)]
    # Each was for the whole model, of which a pipeline's rank has a part.
    return [
        Flow(flow.kind, flow.bytes / step.layout.stages, flow.ranks, flow.stride)
        for flow in found
        if flow.ranks > 1 and flow.bytes
    ]


def by_kind(flows: Iterable[Flow]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for flow in flows:
        totals[flow.kind] = totals.get(flow.kind, 0) + round(flow.bytes)
    return totals


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks


def _of_weights(work: Workload, step: Step) -> Iterator[Flow]:
    layout = step.layout
    tp, state = layout.tp, layout.shards * layout.cp
    # A block is gathered for each forward and each backward pass. The rest stays gathered.
    parts = [(work.blocks, 1 if layout.keeps_gathered else 2 * step.passes), (work.outside, 1)]
    if layout.stages > 1:
        parts.append((work.tied, 1))
        tied = (work.tied.divided.trained / tp + work.tied.whole.trained) / state
        yield Flow("pp", 2 * tied * _FP32, layout.stages, layout.devices // layout.stages)
    for part, gathers in parts:
        yield from _of_state(part.divided, step, gathers, tp, state, tp)
        undivided = [part.whole]
        if layout.ep > 1:
            ranks = layout.shards * tp // layout.ep
            yield from _of_state(part.experts, step, gathers, layout.ep, ranks, layout.ep)
        else:
            undivided.append(part.experts)
        for weights in undivided:  # Each rank of `tp` has a term of their gradient.
            yield from _of_state(weights, step, gathers, 1, state, tp)
            yield Flow("tp", 2 * _others(tp) * weights.trained / state * _FP32, tp, 1)


def _of_state(
    weights: Parameters, step: Step, gathers: int, cuts: int, shards: int, stride: int
) -> Iterator[Flow]:
    """For weights that are cut in `cuts` pieces, each of which `shards` ranks then share."""
    replicas, gradients = step.layout.replicas, weights.trained / cuts * _FP32
    sums = 1 if step.layout.keeps_gradients else step.passes
    moved = gathers * weights.gathered / cuts + sums * gradients
    yield Flow("shards", _others(shards) * moved, shards, stride)
    yield Flow("replicas", 2 * _others(replicas) * gradients / shards, replicas, shards * stride)


def _of_activations(work: Workload, step: Step) -> Iterator[Flow]:
    """The backward pass sends as much as the forward pass, which recomputation repeats."""
    layout, value = step.layout, work.value_bytes
    tp, cp, ep = layout.tp, layout.cp, layout.ep
    tokens = step.passes * step.tokens / cp
    times = 2 if step.recompute == "none" else 3

    # The embedding scatters the sequence, and the head gathers it.
    width = times * work.gathered_width + 2 * work.scattered_width + 4 * work.width
    if step.recompute == "full":  # `selective` keeps what was scattered.
        width += work.scattered_width - work.closing_width
    loss = 2 * _FP32 * tp  # Each rank's logit for the target, and its sum over the vocabulary.
    yield Flow("tp", _others(tp) * tokens * (width * value + loss), tp, 1)

    yield Flow("cp", _others(cp) * times * tokens * work.attention_width / tp * value, cp, tp)

    row = 2 * work.width * value + _FP32  # To the expert with its weight, and back.
    yield Flow("ep", _others(ep) * times * tokens / tp * work.routed_rows * row, ep, 1)

    handovers = 2 * (layout.stages * layout.interleave - 1)
    hidden = tokens / tp * work.width * value
    yield Flow("pp", handovers * hidden, layout.stages, layout.devices // layout.stages)
