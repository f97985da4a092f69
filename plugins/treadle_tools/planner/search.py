"""Finds the fastest layouts that fit, each with its best micro-batch and recomputation."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from treadle import tools
from treadle.contracts.strategy import Strategy
from treadle.errors import Refused
from treadle.plan.plan import Plan
from treadle_tools.planner import timing, traffic
from treadle_tools.planner.floor import MemoryFloor
from treadle_tools.planner.timing import Cluster
from treadle_tools.planner.traffic import Step
from treadle_tools.planner.workload import Workload
from treadle_tools.preflight.phases import sized_plans

MOST_LISTED = 10


@dataclass(frozen=True, kw_only=True)
class Candidate:
    overrides: tuple[str, ...]
    """Those that give the layout."""
    step: Step
    micro_batch: int
    sent: dict[str, int]
    seconds: float


def plan_layouts(plan: Plan, links: tuple[float, float] | None = None) -> dict[str, Any]:
    """As JSON values: what was `assumed`, and the layouts that `fit`, fastest first."""
    links = links or timing.USUAL_LINKS
    if len(links) != 2 or not all(0 < speed < math.inf for speed in links):
        raise Refused(f"--links: give two speeds above 0, in GB/s, and not {links}.")
    cluster, work = Cluster.of(plan.hardware, plan.shape[1], links), Workload.of(plan)
    plans = {
        overrides: _with(plan, strategy) for overrides, strategy in tools.load("layouts")(plan)
    }
    floor = MemoryFloor(next(iter(plans.values())))
    candidates = [
        candidate
        for overrides, laid_out in plans.items()
        for candidate in _candidates(laid_out, overrides, work, cluster)
        if floor.may_fit(candidate.step)
    ]
    rows: dict[tuple[int, ...], dict[str, Any]] = {}
    for each in sorted(candidates, key=lambda candidate: candidate.seconds):
        layout = each.step.layout
        degrees = (layout.replicas, layout.shards, layout.cp, layout.tp, layout.stages, layout.ep)
        if degrees in rows:
            continue
        strategy = plans[each.overrides].strategy
        if memory := _memory_if_fits(_with(plan, strategy, each.step.recompute, each.micro_batch)):
            rows[degrees] = _row(each, memory)
        if len(rows) == MOST_LISTED:
            break
    return {"assumed": dataclasses.asdict(cluster), "fit": list(rows.values())}


def _with(plan: Plan, strategy: Strategy, recompute: Any = "none", micro_batch: int = 1) -> Plan:
    return plan.replace(
        strategy=strategy,
        train=dataclasses.replace(plan.train, recompute=recompute, micro_batch=micro_batch),
        assumed_hardware=plan.hardware,
        assumed_shape=plan.shape,
        assumed_vocab_size=plan.vocab_size,
        assumed_network=plan.network,
    )


def _memory_if_fits(plan: Plan) -> int | None:
    """The most that any phase needs. None if one doesn't fit, or the layout can't divide it."""
    of_phases = sized_plans(plan).values()
    try:
        findings = [finding for sized in of_phases for finding in sized.strategy.check(sized)]
    except Refused:
        return None
    if any(finding.level == "error" for finding in findings):
        return None
    most = max((sized.memory() for sized in (plan, *of_phases)), key=lambda memory: memory.total)
    return most.total if most.fits else None


def _candidates(
    plan: Plan, overrides: tuple[str, ...], work: Workload, cluster: Cluster
) -> Iterator[Candidate]:
    layout, batch = plan.layout, plan.rank_batch
    # Powers of two, evened out as a run does it.
    sizes = {math.ceil(batch / math.ceil(batch / 2**i)) for i in range(batch.bit_length() + 1)}
    for size in sorted(sizes):
        if (count := math.ceil(batch / size)) < layout.stages:
            break
        passes, tokens = layout.passes(count), size * plan.train.seq_len
        for recompute in traffic.RECOMPUTE:
            step = Step(layout=layout, recompute=recompute, passes=passes, tokens=tokens)
            flows = traffic.flows(work, step)
            yield Candidate(
                overrides=overrides,
                step=step,
                micro_batch=size,
                sent=traffic.by_kind(flows),
                seconds=timing.seconds(work, step, flows, cluster),
            )


def _row(candidate: Candidate, memory: int) -> dict[str, Any]:
    step, size = candidate.step, candidate.micro_batch
    batching = [f"train.micro_batch={size}", f"train.recompute={step.recompute}"]
    return {
        "layout": str(step.layout),
        "keeps_gathered": step.layout.keeps_gathered,
        "keeps_gradients": step.layout.keeps_gradients,
        "micro_batch": size,
        "recompute": step.recompute,
        "memory": memory,
        "sent": sum(candidate.sent.values()),
        "sent_by": candidate.sent,
        "idle": timing.idle_share(step),
        "seconds": candidate.seconds,
        "overrides": [*candidate.overrides, *batching],
    }
