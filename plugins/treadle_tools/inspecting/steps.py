"""The samples that a step trains on."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import Refused
from treadle.plan.plan import Plan
from treadle_tools.inspecting.decoding import Decoder


def step_samples(plan: Plan, step: int | None, most: int) -> dict[str, Any]:
    """The first `most` of them, decoded, with the masks that training draws."""
    assert plan.codec is not None and plan.steps is not None
    step = 1 if step is None else step
    if not 1 <= step <= plan.steps:
        raise Refused(f"--step: the run has steps 1 to {plan.steps:,}, and no step {step:,}.")
    reading, seq_len = plan.samples("train"), plan.train.seq_len
    indices = range((step - 1) * plan.train.global_batch, step * plan.train.global_batch)
    decoder, samples = Decoder(plan.codec), []
    for index in indices[:most]:
        sample, rng = reading[index], np.random.default_rng([plan.run.seed, index])
        example = plan.objective.example(sample, seq_len, plan.codec, rng)
        samples.append({"index": index, **decoder.sample(sample, example)})
    return {"step": step, "global_batch": len(indices), "seq_len": seq_len, "samples": samples}
