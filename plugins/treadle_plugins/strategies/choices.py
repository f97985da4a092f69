"""The layouts that the planner weighs for a run."""

import dataclasses
import itertools
from collections.abc import Iterator

from treadle import Plan, Strategy
from treadle_plugins.strategies import misfits
from treadle_plugins.strategies.layouts import DDP, FSDP2, TP, Single

_INTERLEAVES = (1, 2, 4)


def layout_choices(plan: Plan) -> Iterator[tuple[tuple[str, ...], Strategy]]:
    """Each strategy that the model and the devices allow, after the overrides that choose it.

    The first keeps the whole model on each device.
    """
    if plan.world_size == 1:
        yield ("strategy=single",), Single()
        return
    yield ("strategy=ddp",), DDP()
    if plan.shape[0] == 1 and not any(misfits.of_matrices_and_sequences(plan, plan.world_size, 1)):
        yield ("strategy=tp",), TP()
    if any(parameter.ndim == 0 for parameter in plan.network.parameters()):
        return  # FSDP2 can't shard those.
    for strategy in _sharded(plan):
        yield ("strategy=fsdp2", *_settings(strategy, plan.strategy)), strategy


def _settings(strategy: FSDP2, present: Strategy) -> Iterator[str]:
    """A default is given too where it must undo an earlier override in the same command."""
    for field in dataclasses.fields(strategy):
        value = getattr(strategy, field.name)
        if value != field.default or value != getattr(present, field.name, value):
            yield f"strategy.{field.name}={str(value).lower()}"


def _sharded(plan: Plan) -> Iterator[FSDP2]:
    """`tp` and `cp` stay within a node. Offloading, which is a last resort, is left out."""
    from treadle.nn import Experts

    devices, node = plan.world_size, plan.shape[1]
    has_experts = any(isinstance(module, Experts) for module in plan.network.modules())
    for tp, cp, pp in itertools.product(_divisors(node), _divisors(node), _divisors(devices)):
        if node % (tp * cp) or devices % (tp * cp * pp):
            continue
        data_ranks = devices // (tp * cp * pp)
        # The state is sharded over all of these ranks, over those in one node, or over none.
        for shards in sorted({data_ranks, node // (tp * cp), 1}):
            if data_ranks % shards:
                continue
            experts = _divisors(shards * tp) if has_experts else [1]
            for ep, interleave in itertools.product(experts, _INTERLEAVES if pp > 1 else [1]):
                strategy = FSDP2(
                    tp=tp, cp=cp, replicas=data_ranks // shards, pp=pp, interleave=interleave, ep=ep
                )
                is_sharded = shards * cp > 1
                is_ddp_or_tp = not is_sharded and pp == ep == 1 and tp in (1, devices)
                if is_ddp_or_tp or any(misfits.of_stages_and_experts(plan, strategy, devices)):
                    continue
                yield strategy
                if is_sharded:
                    yield dataclasses.replace(strategy, reshard=False)
                    yield dataclasses.replace(strategy, reshard=False, sum_once=True)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
