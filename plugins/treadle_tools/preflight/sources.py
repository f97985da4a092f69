"""Whether there is enough data: exactly once it is prepared, and by its size before that."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from treadle.contracts.component import Finding
from treadle_tools.phases.reading import Reading
from treadle_tools.phases.sources import FlatDealer
from treadle_tools.phases.timeline import has_phases

if TYPE_CHECKING:
    from treadle.plan.plan import Plan

_MOST_EPOCHS = 4
_FEWEST_VALIDATION_SEQUENCES = 8


def epochs(plan: Plan) -> Mapping[str, float]:
    """How often the run goes through each source. Empty if that can't be told yet."""
    if plan.prepared is not None and plan.steps is not None:
        if has_phases(plan) or plan.start.step:
            return Reading(plan).epochs()
        return plan.samples("train").epochs(plan.steps * plan.train.global_batch)
    sizes = _estimate(plan)
    if plan.steps is None:
        return dict.fromkeys(sizes, plan.train.epochs or 0) if len(sizes) == 1 else {}
    tokens: defaultdict[str, float] = defaultdict(float)  # Of a branch, only its own.
    for stretch in plan.stretches:
        shares = {name: share for name, (share, _, _) in sizes.items()}
        if sizes and stretch.data_phase is not None:
            shares = FlatDealer(plan.data, stretch.data_phase).shares()
        for name, share in shares.items():
            tokens[name] += share * stretch.steps * stretch.step_tokens
    return {name: tokens[name] / size for name, (_, size, _) in sizes.items() if size}


def repetition(plan: Plan) -> Iterator[Finding]:
    passes = epochs(plan)
    if plan.steps is None or (plan.train.epochs and len(passes) == 1):
        return  # So many were asked for.
    for name, count in passes.items():
        if count > _MOST_EPOCHS + 0.5:
            source = "the data" if len(passes) == 1 else f"the source '{name}'"
            message = (
                f"the run goes through {source} {'' if plan.prepared else 'about '}{count:,.0f} "
                f"times. Beyond {_MOST_EPOCHS} or so, a model memorises more than it learns."
            )
            fewer = f"train.steps={max(1, math.floor(plan.steps * _MOST_EPOCHS / count))}"
            fix = f"train.epochs={_MOST_EPOCHS}" if len(passes) == 1 else fewer
            yield Finding("warning", "data", message, fix)


def splits(plan: Plan) -> Iterator[Finding]:
    if plan.prepared is not None and not len(plan.samples("train")):
        yield Finding("error", "data", "the training split is empty.")
    sizes = _estimate(plan) if plan.prepared is None else {}
    if sizes and not any(train for _, train, _ in sizes.values()):
        yield Finding("error", "data", "there is no text to train on.")
        return
    if plan.train.eval_tokens == 0:
        return
    if plan.prepared is not None:
        count, about = len(plan.samples("validation")), ""
    elif sizes:
        tokens = sum(validation for _, _, validation in sizes.values())
        count, about = math.ceil(tokens / plan.train.seq_len), "about "
    else:
        return
    fix = _larger_validation_split(plan.config.tree["data"])
    if not count:
        message = "the validation split is empty, so there is no val/loss."
        yield Finding("warning", "data", message, fix)
    elif count < _FEWEST_VALIDATION_SEQUENCES:
        message = f"the validation split has only {about}{count} sequence(s), so val/loss is noisy."
        yield Finding("warning", "data", message, fix)


def _larger_validation_split(data: Mapping[str, Any]) -> str:
    """An override that holds out a tenth, unless the dataset can't or already does."""
    if "split" not in data:
        return ""
    if (shares := data["split"]) and shares[1] * 10 >= sum(shares):
        return ""
    return "data.split=90,10"


def _estimate(plan: Plan) -> Mapping[str, tuple[float, float, float]]:
    vocabulary = plan.vocab_size
    return plan.data.estimate(1.0 if vocabulary < 512 else 3.0 if vocabulary < 16_384 else 4.0)
