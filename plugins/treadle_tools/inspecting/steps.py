"""The samples that a step trains on, and the phases that the steps fall in."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np

from treadle.errors import Refused
from treadle.plan.plan import Plan
from treadle.store import skips
from treadle_tools.inspecting.decoding import Decoder
from treadle_tools.phases.reading import Reading
from treadle_tools.phases.sources import FlatDealer
from treadle_tools.phases.start import Start, parent_of
from treadle_tools.phases.timeline import has_phases
from treadle_tools.preflight.phases import timing


def refuse_unclear_steps(plan: Plan) -> None:
    """A parent that can't be read, or phases that overlap, leave open what a step trains on."""
    if plan.run.parent and plan.run.inherit == "all" and plan.start == Start():
        parent_of(plan)
    if errors := [str(finding) for finding in timing(plan) if finding.level == "error"]:
        raise Refused("\n".join(errors))


def phases(plan: Plan) -> list[dict[str, Any]]:
    """With the stretches between them, which have no name. Empty if the run has no phases."""
    if not has_phases(plan):
        return []
    return [
        {"name": each.name, **asdict(each), "mix": FlatDealer(plan.data, each.data_phase).shares()}
        for each in plan.stretches
        if each.steps
    ]


def step_samples(plan: Plan, step: int | None, most: int) -> dict[str, Any] | None:
    """The first `most` of them, decoded, with the masks that training draws.

    By default those of the run's first step, or None if they can't be told.
    """
    assert plan.codec is not None and plan.steps is not None
    first, last = plan.start.step + 1, plan.steps
    if step is None and (plan.start.began_earlier or first > last):
        return None
    step = first if step is None else step
    if not first <= step <= last:
        raise Refused(f"--step: the run has steps {first:,} to {last:,}, and no step {step:,}.")
    reading, stretch = Reading(plan, skips.read(plan.config.dir)), plan.stretch_at(step)
    decoder, samples = Decoder(plan.codec), []
    for index in reading.indices(step)[:most]:
        sample, rng = reading[index], np.random.default_rng([plan.run.seed, index])
        example = plan.objective.example(sample, stretch.seq_len, plan.codec, rng)
        samples.append({"index": index, **decoder.sample(sample, example)})
    return {
        "step": step,
        "phase": stretch.name or None,
        "global_batch": stretch.global_batch,
        "seq_len": stretch.seq_len,
        "samples": samples,
    }
