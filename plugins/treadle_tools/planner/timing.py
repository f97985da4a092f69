"""Estimates a step's time. It serves to rank layouts, and has not been compared with any cluster.

work      the busiest rank's FLOPs / its speed, plus what tp, cp and ep send / the link's speed
hidden    what shards, replicas and pp send / the link's speed, which goes on beside the work
step      max(work, hidden) / (1 - idle) + min(work, hidden) / 4
idle      (P - 1) / (V m + P - 1), for a pipeline of P ranks with V stages each and m passes
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.contracts.hardware import Hardware
from treadle_tools.planner.traffic import Flow, Step
from treadle_tools.planner.workload import Workload

USUAL_LINKS = (300.0, 40.0)
"""In GB/s, about what collectives get from an H100's NVLink and from 400 Gb/s InfiniBand."""
_SHARE_OF_PEAK = 0.5
_UNKNOWN_PEAK = {"cuda": 200e12, "cpu": 100e9}
_RECOMPUTING = {"none": 1.0, "selective": 1.08, "full": 4 / 3}
_NOT_HIDDEN = 1 / 4
_OVERHEAD_TOKENS = 256
"""A micro-batch reads every weight and adds to its gradient, which takes as long as this many
tokens that all use the weight. So small ones are slow, above all on a rank with many experts."""


@dataclass(frozen=True, kw_only=True)
class Cluster:
    node_size: int
    flops: float
    """What a device does in a second, while it computes."""
    inside: float
    """The bytes that it can send in a second within its node."""
    between: float
    """The same, to other nodes."""

    @classmethod
    def of(cls, hardware: Hardware, node_size: int, links: tuple[float, float]) -> Cluster:
        """`links` are `inside` and `between`, in GB/s."""
        flops = _SHARE_OF_PEAK * (hardware.flops or _UNKNOWN_PEAK[hardware.kind])
        return cls(node_size=node_size, flops=flops, inside=links[0] * 1e9, between=links[1] * 1e9)

    def seconds_for(self, flow: Flow) -> float:
        if flow.ranks * flow.stride <= self.node_size:
            return flow.bytes / self.inside
        local = max(1, self.node_size // flow.stride)
        if flow.kind in ("cp", "ep"):  # An all-to-all sends straight to each rank.
            leaving = (flow.ranks - local) / (flow.ranks - 1)
        elif flow.kind == "pp":
            leaving = 1
        else:  # A ring leaves a node only once, so its ranks there share their links.
            leaving = 1 / local
        return flow.bytes * max(leaving / self.between, 1 / self.inside)


def idle_share(step: Step) -> float:
    waits = step.layout.stages - 1
    return waits / (step.layout.interleave * step.passes + waits)


def seconds(work: Workload, step: Step, flows: Sequence[Flow], cluster: Cluster) -> float:
    layout = step.layout
    tokens = step.tokens / (layout.tp * layout.cp) + _OVERHEAD_TOKENS
    experts = work.blocks.experts.gathered / work.value_bytes / (layout.ep * layout.stages)
    flops = tokens * _most_flops(work, step) + _OVERHEAD_TOKENS * 6 * experts
    busy, hidden = step.passes * flops / cluster.flops, 0.0
    for flow in flows:
        if flow.kind in ("tp", "cp", "ep"):
            busy += cluster.seconds_for(flow)
        else:
            hidden += cluster.seconds_for(flow)
    return max(busy, hidden) / (1 - idle_share(step)) + _NOT_HIDDEN * min(busy, hidden)


def _most_flops(work: Workload, step: Step) -> float:
    """For a token, on the pipeline's rank that has the most."""
    ranks, first = [0.0] * step.layout.stages, 0
    for stage, size in enumerate(step.layout.stage_blocks or (len(work.block_flops),)):
        blocks = sum(work.block_flops[first : first + size])
        ranks[stage % len(ranks)] += blocks * _RECOMPUTING[step.recompute]
        first += size
    ranks[-1] += work.head_flops
    return max(ranks)
