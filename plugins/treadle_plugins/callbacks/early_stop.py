"""Ends a run that has stopped improving."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from treadle import Callback, Context, Finding, Plan


@dataclass(kw_only=True)
class EarlyStop(Callback):
    """Completes the run, with a last validation and checkpoint, once a metric stops improving."""

    metric: str = "val/loss"
    """Any name in metrics.jsonl."""
    mode: Literal["min", "max"] = "min"
    """Which end of `metric` is best."""
    patience: Annotated[int, Field(ge=1)] = 3
    """How many measurements in a row may fail to improve on the best."""
    min_delta: Annotated[float, Field(ge=0)] = 0.0
    """A gain must be larger than this to count."""
    target: float | None = None
    """Also stop as soon as `metric` is this good."""

    def __post_init__(self) -> None:
        self._best: float | None = None
        self._misses = 0
        self._seen_step = -1

    def check(self, plan: Plan) -> Iterator[Finding]:
        if problem := plan.unknown_metric(self.metric):
            key = plan.key_of(self)
            yield Finding("error", f"{key}.metric", problem)

    def on_log(self, ctx: Context) -> None:
        if self.metric not in ctx.metrics or ctx.step == self._seen_step:
            return
        value, sign = ctx.metrics[self.metric], 1 if self.mode == "min" else -1
        self._seen_step = ctx.step
        if self._best is None or sign * (self._best - value) > self.min_delta:
            self._best, self._misses = value, 0
        else:
            self._misses += 1
        if not ctx.is_main or ctx.step == ctx.steps:
            return
        if self.target is not None and sign * value <= sign * self.target:
            ctx.request_stop(f"{self.metric} has reached {self.target:g}.")
        elif self._misses >= self.patience:
            ctx.request_stop(
                f"{self.metric} hasn't improved on {self._best:.4f} in {self._misses} measurements."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"watching": [self.metric, self.mode], "best": self._best, "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if list(state["watching"]) == [self.metric, self.mode]:
            self._best, self._misses = state["best"], state["misses"]
