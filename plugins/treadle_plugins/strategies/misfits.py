"""Why a run can't have the degrees that it asks for, and the nearest ones that it can."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle import Plan

if TYPE_CHECKING:
    from treadle_plugins.strategies.layouts import FSDP2

Misfits: TypeAlias = Iterator[tuple[str, str]]
"""The key at fault and the reason, for each way in which a run can't be so divided."""


def of_matrices_and_sequences(plan: Plan, tp: int, cp: int) -> Misfits:
    structure, model = plan.network.structure, type(plan.model).__name__
    if tp > 1 and not structure.tp:
        yield "strategy.tp", f"the model ({model}) declares no plan for tensor parallelism."
    for key, size in structure.tp_divides.items():
        if size % tp:
            yield key, f"tensor parallelism over {tp} ranks doesn't divide {size}."
    if cp > 1 and structure.kv_heads is None:
        yield "strategy.cp", f"the model ({model}) doesn't declare support for context parallelism."
    elif cp > 1 and structure.kv_heads and structure.kv_heads % (tp * cp):
        yield "strategy.cp", f"tp × cp = {tp * cp} doesn't divide {structure.kv_heads} KV heads."
    if plan.train.seq_len % (tp * cp):
        yield "train.seq_len", f"tp × cp = {tp * cp} doesn't divide {plan.train.seq_len}."


def of_stages_and_experts(plan: Plan, asked: FSDP2, devices: int) -> Misfits:
    """All that a layout with `pp` or `ep` needs, except a small enough micro-batch."""
    needed = asked.tp * asked.cp * asked.replicas * asked.pp
    if devices % needed:
        product = f"tp × cp × replicas × pp = {needed}"
        yield "strategy", f"{product} doesn't divide the {devices} device(s)."
        return
    if asked.interleave > 1 and asked.pp == 1:
        yield "strategy.interleave", "it needs a pipeline, and strategy.pp is 1."
    yield from of_matrices_and_sequences(plan, asked.tp, asked.cp)
    for degree in ("pp", "ep"):
        if getattr(asked, degree) > 1:
            for other in _unsupported(plan, asked):
                yield f"strategy.{degree}", f"it isn't supported together with {other}."
    if asked.pp > 1:
        yield from _of_stages(plan, asked, _rank_batch(plan, asked, devices))
    if asked.ep > 1:
        yield from _of_experts(plan, asked, devices // needed)


def _unsupported(plan: Plan, asked: FSDP2) -> list[str]:
    in_use = {
        "strategy.cp": asked.cp > 1,
        "strategy.offload": asked.offload,
        "an objective that has a teacher or a reference model": plan.objective.frozen_models(),
    }
    return [name for name, used in in_use.items() if used]


def _of_stages(plan: Plan, asked: FSDP2, rank_batch: int) -> Misfits:
    from treadle_plugins.strategies.stages import obstacles

    blocks, stages = len(plan.network.structure.blocks), asked.pp * asked.interleave
    if obstacle := next(obstacles(plan.network), None):
        yield "strategy.pp", f"the model ({type(plan.model).__name__}) {obstacle}"
    if blocks < stages:
        yield "strategy.pp", f"pp × interleave = {stages} stages can't share {blocks} layer(s)."
    if rank_batch < asked.pp:
        reason = f"a pipeline of {asked.pp} ranks needs as many micro-batches"
        yield "train.global_batch", f"{reason}, but gets only {rank_batch} sequence(s) a step."


def _of_experts(plan: Plan, asked: FSDP2, shards: int) -> Misfits:
    from treadle.nn import Experts

    structure, model = plan.network.structure, f"the model ({type(plan.model).__name__})"
    layers = {
        n: module for n, module in plan.network.named_modules() if isinstance(module, Experts)
    }
    if not layers:
        yield "strategy.ep", f"{model} declares no experts (treadle.nn.Experts)."
    for prefix, experts in layers.items():
        if experts.count % asked.ep:
            yield "strategy.ep", f"{asked.ep} ranks don't divide {experts.count} experts."
        for name, buffer in experts.named_buffers(prefix):
            if buffer.shape[:1] == (experts.count,):
                yield "strategy.ep", f"{model} has the buffer '{name}', which can't be divided."
        for name, parameter in experts.named_parameters(prefix):
            if parameter.shape[:1] != (experts.count,):
                yield "strategy.ep", f"{model} doesn't stack '{name}' by expert in dimension 0."
            module = name.rpartition(".")[0]
            style = structure.match(structure.tp, module)
            if asked.tp > 1 and (name in structure.tp_cuts or style):
                yield "strategy.ep", f"{model} has tensor parallelism divide '{name}' already."
    if (room := shards * asked.tp) % asked.ep:
        reason = f"{asked.ep} doesn't divide shards × tp, which is {room}"
        yield "strategy.ep", f"{reason}: the devices over pp × replicas."


def _rank_batch(plan: Plan, asked: FSDP2, devices: int) -> int:
    return math.ceil(plan.train.global_batch / (devices // (asked.tp * asked.cp * asked.pp)))


def smaller_micro_batch(plan: Plan, asked: FSDP2, devices: int) -> list[str]:
    """An override, if `train.micro_batch` leaves a pipeline fewer micro-batches than ranks."""
    size, rank_batch = plan.train.micro_batch, _rank_batch(plan, asked, devices)
    if size == "auto" or math.ceil(rank_batch / size) >= asked.pp:
        return []
    return [f"train.micro_batch={rank_batch // asked.pp}"]


def nearest(plan: Plan, asked: FSDP2) -> str:
    """Overrides that mend `of_stages_and_experts`: more devices if it lacks only those."""
    nodes, devices = plan.shape[0], plan.world_size
    least = math.lcm(asked.tp, asked.ep) * asked.cp * asked.replicas * asked.pp
    enough = math.lcm(least, nodes)
    if devices < least and not any(of_stages_and_experts(plan, asked, enough)):
        more = f"launcher.devices={enough // nodes}"
        return " ".join([more, *smaller_micro_batch(plan, asked, enough)])

    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    choices: dict[str, list[Any]] = {
        "offload": [asked.offload, False],
        "cp": [asked.cp, 1],
        "replicas": [asked.replicas, 1],
        "tp": divisors,
        "pp": divisors,
        "interleave": list(range(1, min(asked.interleave, len(plan.network.structure.blocks)) + 1)),
        "ep": divisors,
    }
    candidates = [
        {key: new for key, new in zip(choices, values, strict=True) if new != getattr(asked, key)}
        for values in itertools.product(*(dict.fromkeys(c or [1]) for c in choices.values()))
    ]

    def distance(changes: dict[str, Any]) -> tuple[int, int, bool]:
        steps = sum(abs(new - getattr(asked, key)) for key, new in changes.items())
        return len(changes), steps, "pp" in changes or "ep" in changes

    changes = next(
        changes
        for changes in sorted(candidates, key=distance)
        if not any(of_stages_and_experts(plan, dataclasses.replace(asked, **changes), devices))
    )
    overrides = [f"strategy.{key}={str(new).lower()}" for key, new in changes.items()]
    overrides += smaller_micro_batch(plan, dataclasses.replace(asked, **changes), devices)
    return " ".join(overrides)
