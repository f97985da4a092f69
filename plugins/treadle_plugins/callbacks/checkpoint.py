"""When to save, and which checkpoints to keep."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from treadle import Callback, Context, Finding, Plan


@dataclass(kw_only=True)
class Checkpoint(Callback):
    """Saves by steps, by minutes, at each new best and at the end. The newest is always kept."""

    every: Annotated[int, Field(ge=0)] | None = None
    """Steps between saves."""
    minutes: Annotated[float, Field(ge=0)] | None = 30.0
    """The longest time between saves."""
    keep_last: Annotated[int, Field(ge=0)] | None = 2
    """How many of the newest to keep. Null keeps all."""
    keep_best: Annotated[int, Field(ge=0)] = 0
    """How many of the best by `metric` to keep besides. A step that ranks among them is saved."""
    metric: str = "val/loss"
    """Any name in metrics.jsonl."""
    mode: Literal["min", "max"] = "min"
    """Which end of `metric` is best."""
    best_weights_only: bool = False
    """Drop the optimizer's state from checkpoints that are kept only for being best."""

    def on_start(self, ctx: Context) -> None:
        self._saved_at = time.monotonic()
        ranked = ctx.folder.checkpoints.ranked(self.metric, self.mode) if ctx.is_main else []
        self._best = [self._badness(c.metrics[self.metric]) for c in ranked[: self.keep_best]]
        ctx.expect_saves()

    def on_step_end(self, ctx: Context) -> None:
        overdue = self.minutes and time.monotonic() - self._saved_at >= self.minutes * 60
        if (self.every and ctx.step % self.every == 0) or (overdue and ctx.is_main):
            self._request(ctx)

    def on_log(self, ctx: Context) -> None:
        if self.keep_best and ctx.is_main and ctx.step and self.metric in ctx.metrics:
            badness = self._badness(ctx.metrics[self.metric])
            if len(self._best) < self.keep_best or badness < self._best[-1]:
                self._best = sorted([*self._best, badness])[: self.keep_best]
                self._request(ctx)

    def on_end(self, ctx: Context) -> None:
        self._request(ctx)

    def on_checkpoint(self, ctx: Context) -> None:
        if not ctx.is_main or self.keep_last is None:
            return
        best = ctx.folder.checkpoints.ranked(self.metric, self.mode)[: self.keep_best]
        for checkpoint in ctx.folder.checkpoints.list()[: -max(1, self.keep_last)]:
            ctx.check_writable()
            if checkpoint not in best:
                checkpoint.delete(later=True)
            elif self.best_weights_only:
                checkpoint.drop_state()

    def check(self, plan: Plan) -> Iterator[Finding]:
        key = plan.key_of(self)
        if self.every and plan.steps is not None and self.every > plan.steps:
            message = f"{self.every} never comes in a run of {plan.steps} steps."
            yield Finding(
                "warning", f"{key}.every", message, f"{key}.every={max(1, plan.steps // 4)}"
            )
        if self.keep_best and (problem := plan.unknown_metric(self.metric)):
            yield Finding("error", f"{key}.metric", problem)

    def _request(self, ctx: Context) -> None:
        self._saved_at = time.monotonic()
        ctx.request_save()

    def _badness(self, value: float) -> float:
        return value if self.mode == "min" else -value
