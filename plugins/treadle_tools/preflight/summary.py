"""The plan that `treadle check` prints: as JSON values, and as lines."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from treadle.errors import Refused
from treadle_tools.preflight import resources, sources
from treadle_tools.preflight.resources import size

if TYPE_CHECKING:
    from treadle.plan.plan import Plan

_ASSUMED_MFU = 0.4
_BARS = "▁▂▃▄▅▆▇█"


def summarize(plan: Plan) -> dict[str, Any]:
    """What an error in the recipe, or unprepared data, leaves unknown is None."""
    nodes, devices = plan.shape
    found: dict[str, Any] = {
        "dir": str(plan.config.dir),
        "parameters": plan.parameter_count,
        "trained_parameters": plan.trained_count,
        "vocabulary": plan.vocab_size,
        "steps": plan.steps,
        "global_batch": plan.train.global_batch,
        "seq_len": plan.train.seq_len,
        "tokens_per_step": plan.step_tokens,
        "tokens": plan.steps and plan.steps * plan.step_tokens,
        "prepared": plan.prepared is not None,
        "hardware": dataclasses.asdict(plan.hardware),
        "nodes": nodes,
        "devices": devices,
        "precision": plan.precision,
        "lr": _curve(plan),
        "seconds": _seconds(plan),
        **dict.fromkeys(("epochs", "layout", "micro_batch", "memory", "disk")),
    }
    with contextlib.suppress(Refused):
        found["epochs"] = dict(sources.epochs(plan)) or None
    with contextlib.suppress(Refused):
        memory = plan.memory()
        found |= {"layout": str(plan.layout), "micro_batch": plan.micro_batch}
        found["memory"] = dataclasses.asdict(memory) | {"total": memory.total}
        found["memory"]["offloaded"] = resources.offloaded_bytes(plan)
        found["disk"] = {
            "checkpoint": found["memory"].pop("checkpoint"),
            "held": resources.checkpoints_held(plan),
            "staging": resources.staging_bytes(plan),
            "free": resources.free_disk(plan),
        }
    return found


def lines(summary: Mapping[str, Any]) -> Iterator[str]:
    for label, text in _rows(summary):
        yield f"{label:<15}{text}"


def _rows(s: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Run", s["dir"]
    yield "Model", f"{s['parameters']:,} parameters, a vocabulary of {s['vocabulary']:,}"
    if s["trained_parameters"] != s["parameters"]:
        yield "Training", f"{s['trained_parameters']:,} parameters; the rest are frozen"
    step = f"{s['tokens_per_step']:,} tokens a step ({s['global_batch']:,} × {s['seq_len']:,})"
    length = f"{s['steps']:,} steps, {s['tokens']:,} tokens" if s["steps"] else "given in epochs"
    yield "Length", f"{length}; {step}"
    counts = (s["epochs"] or {}).items()
    passes = ", ".join(f"{name} {n:,.0f}" if n >= 100 else f"{name} {n:.3g}" for name, n in counts)
    estimated = "" if s["prepared"] else " (estimated; --prepare counts them)"
    yield "Epochs", passes + estimated if passes else "unknown until the data is prepared"
    is_guess = s["hardware"]["origin"] == "guessed" and s["hardware"]["kind"] != "cpu"
    guess = " (a guess)" if is_guess else ""
    yield "Hardware", f"{s['nodes']} node(s) of {s['devices']} × {s['hardware']['name']}{guess}"
    if s["layout"]:
        yield "Layout", f"{s['layout']}, {s['precision']}, micro-batch {s['micro_batch']}"
    if curve := s["lr"]:
        top, last = max(curve, key=lambda point: point[1]), curve[-1]
        even = [min(curve, key=lambda p: abs(p[0] - last[0] * i / 23))[1] for i in range(24)]
        bars = "".join(_BARS[max(0, round(rate / (top[1] or 1) * 7))] for rate in even)
        yield "Learning rate", f"{bars}  {top[1]:.3g} at step {top[0]:,}, {last[1]:.3g} at the end"
    if memory := s["memory"]:
        parts = ("weights", "gradients", "optimizer", "activations", "workspace")
        yield (
            "Memory",
            f"about {size(memory['total'])} a rank, of {size(memory['available'])} usable",
        )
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


def _curve(plan: Plan) -> list[tuple[int, float]] | None:
    """Steps and rates: 25 evenly spaced, and the peak."""
    if (steps := plan.steps) is None:
        return None

    def rate(step: int) -> float:
        return plan.optimizer.lr * plan.schedule.factor(step, steps)

    early = range(1, min(steps, 20_000) + 1)  # Where a short warm-up ends.
    peak = max([*early, *range(len(early), steps + 1, 1 + steps // 2000)], key=rate)
    chosen = {peak, *(max(1, round(steps * i / 24)) for i in range(25))}
    return [(step, rate(step)) for step in sorted(chosen)]


def _seconds(plan: Plan) -> float | None:
    hardware = plan.hardware
    if hardware.flops:
        rate = hardware.flops * _ASSUMED_MFU * plan.world_size
    elif hardware.kind == "cpu" and hardware.origin == "detected":
        rate = _cpu_flops() / 2
    else:
        return None
    per_token = plan.network.structure.flops_per_token or 6 * plan.parameter_count
    again = 4 / 3 if plan.train.recompute == "full" else 1
    return plan.steps * plan.step_tokens * per_token * again / rate if plan.steps else None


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
