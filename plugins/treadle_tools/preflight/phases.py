"""Whether a run's phases make one plan, and whether each one's steps can be taken."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from treadle.contracts.component import Finding
from treadle.contracts.phases import Phase
from treadle_tools.phases import timeline
from treadle_tools.phases.cutting import stride
from treadle_tools.phases.reading import Reading

if TYPE_CHECKING:
    from treadle.plan.plan import Plan

_MOST_LEFT_OUT = 0.1


def timing(plan: Plan) -> Iterator[Finding]:
    for slot, phases in timeline.phases_of(plan).items():
        if mistakes := list(_out_of_order(plan, slot, phases)):
            yield from mistakes
        elif plan.stretches and plan.stretches[0].steps:
            yield from _unreached(plan, slot, phases)
        if plan.stretches and plan.stretches[0].steps:
            yield from _not_in_tokens(plan, slot, phases)
    for name, phase in plan.train.phases.items():
        if phase.seq_len is None and phase.global_batch is None:
            message = "it changes nothing. Give it a seq_len or a global_batch."
            yield Finding("error", f"train.phases.{name}", message)


def _out_of_order(plan: Plan, slot: str, phases: Mapping[str, Phase]) -> Iterator[Finding]:
    units = {type(m) for phase in phases.values() for m in (phase.start, phase.end) if m}
    if (known := timeline.end_of(plan)) is None and len(units) > 1:
        return  # Shares can be compared with tokens only once the epochs are counted.
    end = known or timeline.Point(tokens=1)

    def rank(moment: int | str) -> float:
        return float(timeline.rank_of(moment, end, plan.step_tokens))

    ordered = timeline.in_order(phases, end, plan.step_tokens)
    for name, phase in ordered.items():
        if phase.end is not None and rank(phase.end) <= rank(phase.start):
            message = f"{_spelled(phase.end)} isn't after its start at {_spelled(phase.start)}."
            yield Finding("error", f"{slot}.phases.{name}.end", message)
    for (name, phase), (next_name, following) in pairwise(ordered.items()):
        key, start = f"{slot}.phases.{name}", _spelled(following.start)
        if rank(phase.start) == rank(following.start):
            message = f"it overlaps '{next_name}': both start at {start}. Move one, or join them."
            yield Finding("error", f"{key}.start", message)
        elif phase.end is not None and rank(phase.end) > rank(following.start):
            message = f"it overlaps '{next_name}', which starts at {start}."
            yield Finding("error", f"{key}.end", message, f"{key}.end={following.start}")


def _unreached(plan: Plan, slot: str, phases: Mapping[str, Phase]) -> Iterator[Finding]:
    reached = {getattr(stretch, f"{slot}_phase") for stretch in plan.stretches}
    end = timeline.end_of(plan)
    assert end is not None and plan.steps is not None
    for name, phase in phases.items():
        key, start = f"{slot}.phases.{name}", timeline.point_of(phase.start, end)
        was_parents = plan.start.step and timeline.is_behind(start, timeline.beginning_of(plan))
        if name not in reached and not was_parents:
            message = (
                f"no step falls in it. It starts at {_spelled(phase.start)}, in a run of "
                f"{plan.steps:,} steps and {plan.tokens_at(plan.steps):,} tokens."
            )
            yield Finding("warning", key, message)


def _not_in_tokens(plan: Plan, slot: str, phases: Mapping[str, Phase]) -> Iterator[Finding]:
    """Numbers so small that they were probably meant as steps or as percentages."""
    for name, phase in phases.items():
        for edge, moment in (("start", phase.start), ("end", phase.end)):
            if isinstance(moment, int) and 0 < moment < plan.stretches[0].step_tokens:
                message = (
                    f"{moment:,} counts tokens, and is within the first step. For a later {edge}, "
                    "give a share such as 80%."
                )
                yield Finding("warning", f"{slot}.phases.{name}.{edge}", message)


def _spelled(moment: int | str) -> str:
    return f"{moment:,} tokens" if isinstance(moment, int) else moment


def sized_plans(plan: Plan) -> dict[str, Plan]:
    """By name, a plan for each of `train.phases` whose sizes aren't the recipe's own."""
    train = plan.train
    plans = {
        name: plan.sized(phase.global_batch or train.global_batch, phase.seq_len or train.seq_len)
        for name, phase in train.phases.items()
    }
    return {name: sized for name, sized in plans.items() if sized is not plan}


def largest(plan: Plan) -> tuple[str | None, Plan]:
    """The phase that needs the most memory, and its plan. None stands for the recipe's sizes."""
    return max([(None, plan), *sized_plans(plan).items()], key=lambda pair: pair[1].memory().total)


def sizes(plan: Plan, check: Callable[[Plan], Iterable[Finding]]) -> Iterator[Finding]:
    """What `check` finds with each phase's sizes and not with the recipe's, in the phase's keys."""
    plans = sized_plans(plan)
    usual = set(check(plan)) if plans else set()
    for name, sized in plans.items():
        phase = plan.train.phases[name]
        own = "|".join(key for key in ("seq_len", "global_batch") if getattr(phase, key))

        def rekeyed(text: str, name: str = name, own: str = own) -> str:
            return re.sub(rf"\btrain\.({own})\b", lambda m: f"train.phases.{name}.{m[1]}", text)

        for finding in check(sized):
            if finding in usual:
                continue
            key, message = rekeyed(finding.key), rekeyed(finding.message)
            if key == finding.key:
                message = f"in the phase '{name}', {message}"
            yield replace(finding, key=key, message=message, fix=rekeyed(finding.fix))


def reading(plan: Plan) -> Iterator[Finding]:
    """Whether each source can go on from one length to another."""
    if plan.prepared is None or not timeline.has_phases(plan):
        return
    found, window = Reading(plan), plan.objective.window
    for name, lengths in found.lengths.items():
        longest = found.places[name].seq_len
        for seq_len in sorted(lengths):
            block = stride(window(longest))
            if (share := block % stride(window(seq_len)) / block) > _MOST_LEFT_OUT:
                message = (
                    f"sequences of {seq_len:,} tokens are cut from ones of {longest:,}, which "
                    f"leaves out {share:.0%} of the text. Choose lengths that divide the longest."
                )
                yield Finding("warning", "train.phases", message)
