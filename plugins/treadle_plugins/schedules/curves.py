"""A linear warm-up, then one of four curves."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field

from treadle import Finding, Plan, Schedule


def _span(value: Any) -> int | str:
    text = str(value).strip()
    if re.fullmatch(r"\d*\.?\d+%", text) and float(text[:-1]) <= 100:
        return text
    if re.fullmatch(r"\d+(\.0*)?([eE]\+?\d+)?", text):
        return int(float(text))
    raise ValueError("it should be a whole number of steps, or a share of the run such as 5%")


Span: TypeAlias = Annotated[int | str, BeforeValidator(_span)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]


def length_of(span: int | str, steps: int) -> int:
    return span if isinstance(span, int) else round(float(span[:-1]) / 100 * steps)


@dataclass(kw_only=True)
class Constant(Schedule):
    """Warms up, then stays at the peak."""

    warmup: Span = "5%"
    """Steps, or a share of the run, over which the rate rises linearly to its peak."""

    def factor(self, step: int, steps: int) -> float:
        warmup = length_of(self.warmup, steps)
        return (
            step / warmup
            if step <= warmup
            else self.after_warmup(step - warmup, steps - warmup, steps)
        )

    def after_warmup(self, done: int, length: int, steps: int) -> float:
        """The factor `done` steps into the `length` that follow the warm-up."""
        return 1.0

    def check(self, plan: Plan) -> Iterator[Finding]:
        if plan.steps is None or plan.steps == 1:
            return
        if (warmup := length_of(self.warmup, plan.steps)) < 0.9 * plan.steps:
            return
        message = f"{warmup} steps take up nearly the whole run of {plan.steps}."
        if warmup >= plan.steps:
            reached = f"the rate ends at {plan.steps / warmup:.0%} of its peak"
            message = f"{warmup} steps take up the whole run of {plan.steps}: {reached}."
        yield Finding("warning", "schedule.warmup", message, "schedule.warmup=5%")


@dataclass(kw_only=True)
class Linear(Constant):
    """Warms up, then falls in a straight line to the floor."""

    floor: Share = 0.1
    """The last rate, as a share of the peak."""
    hold: Span = 0
    """Steps, or a share of the run, to spend at the floor at the end."""

    def after_warmup(self, done: int, length: int, steps: int) -> float:
        progress = min(1.0, done / max(1, length - length_of(self.hold, steps)))
        return self.floor + (1 - self.floor) * self.remaining(progress)

    def remaining(self, progress: float) -> float:
        return 1 - progress


@dataclass(kw_only=True)
class Cosine(Linear):
    """Warms up, then falls along half a cosine to the floor."""

    def remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(kw_only=True)
class WSD(Constant):
    """Warms up, stays at the peak, and falls in a straight line at the end.

    A checkpoint from before the fall can be trained further with `run.parent`.
    """

    decay: Span = "20%"
    """Steps, or a share of the run, that the fall takes."""
    floor: Share = 0.0
    """The last rate, as a share of the peak."""

    def after_warmup(self, done: int, length: int, steps: int) -> float:
        decay = min(length, length_of(self.decay, steps))
        return self.floor + (1 - self.floor) * min(1.0, (length - done) / decay) if decay else 1.0
