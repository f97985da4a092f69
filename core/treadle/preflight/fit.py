"""The overrides that would make a run fit in memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle import registry
from treadle.errors import Failed, Refused

if TYPE_CHECKING:
    from treadle.plan import Plan


def fitting_overrides(plan: Plan, headroom: float = 1.0) -> list[str] | None:
    """The cheapest overrides under which the estimate, times `headroom`, fits. None if none do."""
    from treadle.plan import Plan

    remedies: Sequence[Sequence[str]] = registry.default_for("memory remedies", plan.config.tree)
    # Remedies are listed cheapest first, so a set costs what its dearest member does.
    sets = (
        c for n in range(len(remedies) + 1) for c in itertools.combinations(range(len(remedies)), n)
    )
    for chosen in sorted(sets, key=lambda c: sum(2**i for i in c)):
        overrides = list(dict.fromkeys(line for index in chosen for line in remedies[index]))
        if len({line.partition("=")[0] for line in overrides}) < len(overrides):
            continue  # Two values for one key.
        try:
            other = (
                plan
                if not overrides
                else Plan.of(
                    plan.config.override(overrides),
                    codec=plan.codec,
                    assumed_hardware=plan.hardware,
                    assumed_shape=plan.shape,
                )
            )
            _share_network(plan, other)
            if other.layout.offload and not _can_offload(other):
                continue
            if any(finding.level == "error" for finding in other.strategy.check(other)):
                continue
            size = plan.micro_batch
            while size:
                memory = other.memory(size)
                if memory.total * headroom <= memory.available:
                    chooses = plan.train.micro_batch == "auto" and headroom == 1
                    smaller = size < plan.micro_batch and not chooses
                    return overrides + [f"train.micro_batch={size}"] * smaller
                size //= 2
        except Refused:
            continue
    return None


def _share_network(plan: Plan, other: Plan) -> None:
    """It is slow to build, and its vocabulary may be one that preflight had to assume."""
    vars(other).update(vocab_size=plan.vocab_size, network=plan.network)


def _can_offload(plan: Plan) -> bool:
    from treadle.preflight.resources import host

    return plan.hardware.kind == "cuda" and all(each.level != "error" for each in host(plan))


def more_devices(plan: Plan) -> list[str] | None:
    """The same, on the fewest more GPUs that will do: up to 8 on a node, and then more nodes."""
    nodes, devices = plan.shape
    while plan.hardware.kind == "cuda" and nodes <= 256:
        nodes, devices = (nodes, min(8, 2 * devices)) if devices < 8 else (2 * nodes, devices)
        _share_network(plan, larger := plan.replace(assumed_shape=(nodes, devices)))
        if (found := fitting_overrides(larger)) is not None:
            return [f"launcher.nodes={nodes}"] * (nodes > 1) + [
                f"launcher.devices={devices}",
                *found,
            ]
    return None


def out_of_memory(plan: Plan, error: Exception) -> Failed:
    """What to tell the user when the device ran out after all."""
    memory = plan.memory()
    # The estimate has just proved too low, by at least this much.
    fix = fitting_overrides(plan, headroom=max(1.0, 1.15 * memory.available / memory.total))
    advice = f"Try: {' '.join(fix)}" if fix else "Try more devices, or a shorter train.seq_len."
    cause = ". ".join(str(error).split(". ")[:3])
    return Failed(f"Out of memory at micro-batch {plan.micro_batch}. {cause}.\n{advice}")
