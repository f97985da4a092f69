"""Divides a run's steps into stretches, in each of which the mix, batch and length stay the same.

A phase begins with the first step that has at least its `start` behind it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from treadle.config.settings import TrainPhase
from treadle.contracts.phases import Mixture, Phase

if TYPE_CHECKING:
    from treadle.plan.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Stretch:
    first_step: int
    steps: int
    tokens_before: int
    global_batch: int
    seq_len: int
    data_phase: str | None
    train_phase: str | None

    @property
    def name(self) -> str:
        """That of its phases, or nothing outside any."""
        return " + ".join(dict.fromkeys(filter(None, (self.data_phase, self.train_phase))))

    @property
    def last_step(self) -> int:
        return self.first_step + self.steps - 1

    @property
    def step_tokens(self) -> int:
        return self.global_batch * self.seq_len

    def __str__(self) -> str:
        name = f"phase '{self.name}'" if self.name else "no phase"
        return (
            f"Steps {self.first_step:,} to {self.last_step:,} are in {name}, with "
            f"{self.global_batch:,} sequences of {self.seq_len:,} tokens."
        )


@dataclass(frozen=True)
class Point:
    """Where a run has taken this many steps, and has trained on this many tokens."""

    steps: int = 0
    tokens: int = 0

    def steps_from(self, now: Point, step_tokens: int) -> int:
        """How many more steps reach it: 0 if it lies behind."""
        return max(0, self.steps - now.steps, -((now.tokens - self.tokens) // step_tokens))


def phases_of(plan: Plan) -> dict[str, Mapping[str, Phase]]:
    """By slot."""
    data = plan.data.phases if isinstance(plan.data, Mixture) else {}
    return {"data": data, "train": plan.train.phases}


def has_phases(plan: Plan) -> bool:
    return any(phases_of(plan).values())


def beginning_of(plan: Plan) -> Point:
    return Point(plan.start.step, plan.start.tokens)


def end_of(plan: Plan) -> Point | None:
    """In the unit in which the run's length is given. Epochs are unknown until data is prepared."""
    train = plan.train
    if train.tokens is not None:
        return Point(tokens=train.tokens)
    if train.epochs is not None and plan.prepared is not None:
        samples = max(1, math.ceil(train.epochs * len(plan.samples("train"))))
        return Point(tokens=samples * train.seq_len)
    return None if train.steps is None else Point(steps=train.steps)


def point_of(moment: int | str, end: Point) -> Point:
    if isinstance(moment, int):
        return Point(tokens=moment)
    share = Fraction(moment[:-1]) / 100
    return Point(math.ceil(share * end.steps), math.ceil(share * end.tokens))


def rank_of(moment: int | str, end: Point, step_tokens: int) -> Fraction:
    """For putting moments in order: their tokens, if steps were all of the recipe's own size."""
    if isinstance(moment, int):
        return Fraction(moment)
    return Fraction(moment[:-1]) / 100 * (end.tokens or end.steps * step_tokens)


def in_order(phases: Mapping[str, Phase], end: Point, step_tokens: int) -> dict[str, Phase]:
    names = sorted(phases, key=lambda name: (rank_of(phases[name].start, end, step_tokens), name))
    return {name: phases[name] for name in names}


def stretches(plan: Plan) -> tuple[Stretch, ...]:
    """Those from the run's start on, or none while its length is unknown.

    A branch that begins at or after its own end has one, of no steps.
    """
    if (end := end_of(plan)) is None:
        return ()
    ordered = {slot: in_order(of, end, plan.step_tokens) for slot, of in phases_of(plan).items()}
    moments = [m for of in ordered.values() for p in of.values() for m in (p.start, p.end) if m]
    changes = [end, *(point_of(moment, end) for moment in moments)]
    now, found = beginning_of(plan), list[Stretch]()
    while not (found and is_behind(end, now)):
        data_phase, train_phase = (_current(ordered[slot], now, end) for slot in ("data", "train"))
        sizes = TrainPhase() if train_phase is None else plan.train.phases[train_phase]
        batch = sizes.global_batch or plan.train.global_batch
        seq_len = sizes.seq_len or plan.train.seq_len
        waits = [change.steps_from(now, batch * seq_len) for change in changes]
        steps = 0 if is_behind(end, now) else min(filter(None, waits))
        found.append(
            Stretch(
                first_step=now.steps + 1,
                steps=steps,
                tokens_before=now.tokens,
                global_batch=batch,
                seq_len=seq_len,
                data_phase=data_phase,
                train_phase=train_phase,
            )
        )
        now = Point(now.steps + steps, now.tokens + steps * batch * seq_len)
    return tuple(found)


def flops_by(plan: Plan, step: int) -> float:
    """The training FLOPs by the end of `step`. A parent's tokens count as the first stretch's."""
    total, counted = 0.0, 0
    for stretch in plan.stretches:
        tokens = plan.tokens_at(min(step, stretch.last_step))
        total += (tokens - counted) * plan.flops_per_token(stretch.seq_len)
        counted = tokens
    return total


def is_behind(point: Point, now: Point) -> bool:
    return point.steps <= now.steps and point.tokens <= now.tokens


def _current(ordered: Mapping[str, Phase], now: Point, end: Point) -> str | None:
    """The phase that started last, unless it has ended."""
    for name, phase in reversed(list(ordered.items())):
        if is_behind(point_of(phase.start, end), now):
            has_ended = phase.end is not None and is_behind(point_of(phase.end, end), now)
            return None if has_ended else name
    return None
