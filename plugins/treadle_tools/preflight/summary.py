"""The plan that `treadle check` prints: as JSON values, and as lines."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from treadle.errors import Refused
from treadle_tools.phases import timeline
from treadle_tools.phases.sources import FlatDealer
from treadle_tools.preflight import phases, rates, resources, sources
from treadle_tools.preflight.resources import size

if TYPE_CHECKING:
    from treadle.plan.plan import Plan

_ASSUMED_MFU = 0.4
_MOST_LISTED = 8
_NO_PHASE = "(no phase)"
_BARS = "▁▂▃▄▅▆▇█"


def summarize(plan: Plan) -> dict[str, Any]:
    """What an error in the recipe, or unprepared data, leaves unknown is None."""
    nodes, devices = plan.shape
    found: dict[str, Any] = {
        "dir": str(plan.config.dir),
        "parameters": plan.parameter_count,
        "trained_parameters": plan.trained_count,
        "active_parameters": _active_parameters(plan),
        "vocabulary": plan.vocab_size,
        "steps": plan.steps,
        "global_batch": plan.train.global_batch,
        "seq_len": plan.train.seq_len,
        "tokens_per_step": plan.step_tokens,
        "tokens": plan.steps and plan.tokens_at(plan.steps),
        "start": {"step": plan.start.step, "tokens": plan.start.tokens},
        "prepared": plan.prepared is not None,
        "hardware": dataclasses.asdict(plan.hardware),
        "nodes": nodes,
        "devices": devices,
        "precision": plan.precision,
        "lr": _curve(plan),
        "seconds": _seconds(plan),
        **dict.fromkeys(("epochs", "layout", "micro_batch", "memory", "disk", "phases")),
    }
    with contextlib.suppress(Refused):
        found["epochs"] = dict(sources.epochs(plan)) or None
    with contextlib.suppress(Refused):
        found["phases"] = _phases(plan)
    with contextlib.suppress(Refused):
        largest, sized = phases.largest(plan)
        memory = sized.memory()
        found |= {"layout": str(plan.layout), "micro_batch": plan.micro_batch}
        found["memory"] = dataclasses.asdict(memory) | {"total": memory.total, "phase": largest}
        found["memory"]["offloaded"] = resources.offloaded_bytes(plan)
        found["disk"] = {
            "checkpoint": found["memory"].pop("checkpoint"),
            "held": resources.checkpoints_held(plan),
            "staging": resources.staging_bytes(plan),
            "free": resources.free_disk(plan),
        }
    return found


def _phases(plan: Plan) -> list[dict[str, Any]] | None:
    if not timeline.has_phases(plan) or not plan.stretches:
        return None
    return [
        {
            "name": each.name,
            **dataclasses.asdict(each),
            "tokens": each.steps * each.step_tokens,
            "micro_batch": plan.sized(each.global_batch, each.seq_len).micro_batch,
            "lr": [rates.own_rate(plan, step) for step in (each.first_step, each.last_step)],
            "mix": FlatDealer(plan.data, each.data_phase).shares(),
        }
        for each in plan.stretches
        if each.steps
    ]


def lines(summary: Mapping[str, Any]) -> Iterator[str]:
    for label, text in _rows(summary):
        yield f"{label:<15}{text}"


def _rows(s: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Run", s["dir"]
    yield "Model", f"{s['parameters']:,} parameters, a vocabulary of {s['vocabulary']:,}"
    if s["active_parameters"] != s["parameters"]:
        yield "Active", f"{s['active_parameters']:,} parameters for each token"
    if s["trained_parameters"] != s["parameters"]:
        yield "Training", f"{s['trained_parameters']:,} parameters; the rest are frozen"
    step = f"{s['tokens_per_step']:,} tokens a step ({s['global_batch']:,} × {s['seq_len']:,})"
    length = f"{s['steps']:,} steps, {s['tokens']:,} tokens" if s["steps"] else "given in epochs"
    yield "Length", length if s["phases"] else f"{length}; {step}"
    if start := s["start"]["step"]:
        yield "", f"of which the parent took {start:,} steps, {s['start']['tokens']:,} tokens"
    for number, line in enumerate(_phase_lines(s["phases"] or ())):
        yield "" if number else "Phases", line
    passes = _highest(s["epochs"] or {}, lambda n: f"{n:,.0f}" if n >= 100 else f"{n:.3g}")
    estimated = "" if s["prepared"] else " (estimated; --prepare counts them)"
    yield "Epochs", passes + estimated if passes else "unknown until the data is prepared"
    is_guess = s["hardware"]["origin"] == "guessed" and s["hardware"]["kind"] != "cpu"
    guess = " (a guess)" if is_guess else ""
    yield "Hardware", f"{s['nodes']} node(s) of {s['devices']} × {s['hardware']['name']}{guess}"
    if s["layout"]:
        yield "Layout", f"{s['layout']}, {s['precision']}, micro-batch {s['micro_batch']}"
    if curve := s["lr"]:
        top, last = max(curve, key=lambda point: point[1]), curve[-1]
        first, span = curve[0][0], last[0] - curve[0][0]
        even = [min(curve, key=lambda p: abs(p[0] - first - span * i / 23)) for i in range(24)]
        rate_at = dict(curve)
        if start in rate_at:  # The parent's last rate may lie in a dip narrower than a bar.
            nearest = min(range(24), key=lambda i: abs(even[i][0] - start))
            even[nearest] = (start, rate_at[start])
        bars = "".join(_BARS[max(0, round(rate / (top[1] or 1) * 7))] for _, rate in even)
        yield "Learning rate", f"{bars}  {top[1]:.3g} at step {top[0]:,}, {last[1]:.3g} at the end"
        if start in rate_at and start + 1 in rate_at:
            theirs, ours = rate_at[start], rate_at[start + 1]
            yield "", f"{theirs:.3g} at the parent's step {start:,}, then {ours:.3g}"
    if memory := s["memory"]:
        parts = ("weights", "gradients", "optimizer", "activations", "workspace")
        when = f" in the phase '{memory['phase']}'" if memory["phase"] else ""
        usable = f"{size(memory['available'])} usable"
        yield "Memory", f"about {size(memory['total'])} a rank{when}, of {usable}"
        yield "", ", ".join(f"{part} {size(memory[part])}" for part in parts)
        if memory["offloaded"]:
            host = f"{size(memory['offloaded'])} of host memory a node"
            yield "", f"and {host}, with {size(s['disk']['staging'])} more during a save"
    if disk := s["disk"]:
        held = f"{size(disk['checkpoint'] * disk['held'])} for {disk['held']} at once"
        yield "Checkpoints", f"{size(disk['checkpoint'])} each, {held}; {size(disk['free'])} free"
    if s["seconds"]:
        basis = f"{_ASSUMED_MFU:.0%} MFU" if s["hardware"]["flops"] else "a timed matmul"
        yield "Time", f"roughly {_duration(s['seconds'])} (from {basis})"


def _phase_lines(found: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """For each, a bar that shows where it lies among the run's tokens, and its settings."""
    total, done = sum(each["tokens"] for each in found), 0
    width = max((len(each["name"] or _NO_PHASE) for each in found), default=0)
    for each in found:
        left = min(23, round(24 * done / total))
        done += each["tokens"]
        bar = "·" * left + "█" * max(1, round(24 * done / total) - left)
        last = each["first_step"] + each["steps"] - 1
        yield (
            f"{bar:·<24}  {each['name'] or _NO_PHASE:<{width}}  steps {each['first_step']:,} to "
            f"{last:,}, {each['tokens']:,} tokens"
        )
        indent = " " * (28 + width)
        yield (
            f"{indent}{each['global_batch']:,} × {each['seq_len']:,}, micro-batch "
            f"{each['micro_batch']}, rate {each['lr'][0]:.3g} to {each['lr'][1]:.3g}"
        )
        if "" not in each["mix"]:
            yield indent + _highest(each["mix"], lambda share: f"{100 * share:.3g}%")


def _highest(values: Mapping[str, float], spell: Callable[[float], str]) -> str:
    """Each source's value or, if there are many, the highest."""
    names, more = list(values), ""
    if len(names) > _MOST_LISTED:
        more = f" and {len(names) - _MOST_LISTED:,} more"
        names = sorted(names, key=lambda name: -values[name])[:_MOST_LISTED]
    return ", ".join(f"{name} {spell(values[name])}" for name in names) + more


def _active_parameters(plan: Plan) -> int:
    """All parameters but those of the experts that a token isn't sent to."""
    from treadle.nn import Experts

    idle = 0
    for module in plan.base_network.modules():
        if isinstance(module, Experts):
            each = sum(parameter.numel() for parameter in module.parameters()) // module.count
            idle += each * (module.count - module.active)
    return plan.parameter_count - idle


def _curve(plan: Plan) -> list[tuple[int, float]] | None:
    """Steps and rates: 25 evenly spaced, the peak, and those on either side of a branch."""
    if (steps := plan.steps) is None or steps <= plan.start.step:
        return None
    first, rate = rates.history(plan)
    early = range(first, min(steps, first + 20_000) + 1)  # Where a short warm-up ends.
    peak = max([*early, *range(early[-1], steps + 1, 1 + steps // 2000)], key=rate)
    evenly = (first - 1 + round((steps - first + 1) * i / 24) for i in range(25))
    chosen = {max(first, step) for step in (peak, plan.start.step, plan.start.step + 1, *evenly)}
    return [(step, rate(step)) for step in sorted(chosen)]


def _seconds(plan: Plan) -> float | None:
    hardware = plan.hardware
    if hardware.flops:
        rate = hardware.flops * _ASSUMED_MFU * plan.world_size
    elif hardware.kind == "cpu" and hardware.origin == "detected":
        rate = _cpu_flops() / 2
    else:
        return None
    if not plan.steps:
        return None
    flops = timeline.flops_by(plan, plan.steps) - timeline.flops_by(plan, plan.start.step)
    again = 4 / 3 if plan.train.recompute == "full" else 1
    return flops * again / rate


def _cpu_flops() -> float:
    import torch

    matrix, times = torch.ones(512, 512), []
    for _ in range(5):
        began = time.perf_counter()
        matrix.mm(matrix)
        times.append(time.perf_counter() - began)
    return 2 * 512**3 / min(times)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"
