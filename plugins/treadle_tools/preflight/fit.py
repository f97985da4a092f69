"""The overrides that would make a run fit in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from treadle import tools
from treadle.errors import Failed, Refused
from treadle.plan.plan import Plan
from treadle_tools.preflight import phases

_MOST_DEVICES, _MOST_NODES = 8, 256


def fitting_overrides(plan: Plan, headroom: float = 1.0) -> list[str] | None:
    """The cheapest overrides under which the estimate, times `headroom`, fits. None if none do."""
    remedies = tools.load("remedies")(plan.config.tree)
    for overrides in _combinations(remedies):
        try:
            changed = _with_overrides(plan, overrides)
            if not _is_workable(changed):
                continue
            size = _fitting_micro_batch(changed, plan.micro_batch, headroom)
        except Refused:
            continue
        if size is None:
            continue
        auto_would_find_it = plan.train.micro_batch == "auto" and headroom == 1
        if size < plan.micro_batch and not auto_would_find_it:
            overrides.append(f"train.micro_batch={size}")
        return overrides
    return None


def _combinations(remedies: Sequence[Sequence[str]]) -> Iterator[list[str]]:
    """The overrides of each set of `remedies`, which are listed cheapest first.

    A set costs what its most costly member does, so all sets of the earlier remedies come before
    any that uses a later one: none, A, B, AB, C, AC, and so on.
    """
    sets: list[list[str]] = [[]]
    for remedy in remedies:
        sets += [list(dict.fromkeys([*earlier, *remedy])) for earlier in sets]
    for overrides in sets:
        keys = {line.partition("=")[0] for line in overrides}
        if len(keys) == len(overrides):  # Otherwise a key would have two values.
            yield overrides


def _with_overrides(plan: Plan, overrides: Sequence[str]) -> Plan:
    if not overrides:
        return plan
    return Plan.of(
        plan.config.override(overrides),
        codec=plan.codec,
        assumed_hardware=plan.hardware,
        assumed_shape=plan.shape,
        assumed_vocab_size=plan.vocab_size,
        assumed_network=plan.network,
    ).sized(plan.train.global_batch, plan.train.seq_len)


def _is_workable(plan: Plan) -> bool:
    from treadle_tools.preflight.resources import host

    findings = list(plan.strategy.check(plan))
    if plan.layout.offload:
        if plan.hardware.kind != "cuda":
            return False
        findings += host(plan)
    return all(finding.level != "error" for finding in findings)


def _fitting_micro_batch(plan: Plan, size: int, headroom: float) -> int | None:
    """`size`, halved until it fits."""
    while size:
        memory = plan.memory(size)
        if memory.total * headroom <= memory.available:
            return size
        size = (size + 1) // 2 if size > 1 else 0
    return None


def more_devices(plan: Plan) -> list[str] | None:
    """The same, on the fewest more GPUs that will do: up to 8 on a node, and then more nodes."""
    nodes, devices = plan.shape
    while plan.hardware.kind == "cuda" and nodes <= _MOST_NODES:
        if devices < _MOST_DEVICES:
            devices = min(_MOST_DEVICES, 2 * devices)
        else:
            nodes *= 2
        larger = plan.replace(
            assumed_shape=(nodes, devices), assumed_network=plan.network, assumed_layout=None
        )
        if (found := fitting_overrides(larger)) is not None:
            more_nodes = [f"launcher.nodes={nodes}"] if nodes > 1 else []
            return [*more_nodes, f"launcher.devices={devices}", *found]
    return None


def out_of_memory(plan: Plan, error: Exception) -> Failed:
    """What to tell the user when the device ran out after all."""
    phase, plan = phases.largest(plan)
    memory = plan.memory()
    # The estimate has just proved too low, by at least this much.
    fix = fitting_overrides(plan, headroom=max(1.0, 1.15 * memory.available / memory.total))
    if plan.cuda_graphs:  # They reserve more than the estimate knows.
        fix = ["train.cuda_graphs=false"]
    advice = f"Try: {' '.join(fix)}" if fix else "Try more devices, or a shorter train.seq_len."
    cause = ". ".join(str(error).split(". ")[:3])
    where = f", probably in the phase '{phase}'" if phase else ""
    return Failed(f"Out of memory at micro-batch {plan.micro_batch}{where}. {cause}.\n{advice}")
