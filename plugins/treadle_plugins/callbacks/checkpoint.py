"""When to save, and which checkpoints to keep."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from treadle import Callback, Context, Finding, Plan, SavedCheckpoint, StepLoss
from treadle_plugins.callbacks.spike_detector import SpikeDetector
from treadle_plugins.callbacks.spikes import Spikes

log = logging.getLogger("treadle")

_LASTING = 5
"""For how many steps the loss must stay high before it is worth a warning."""


class _Jump(NamedTuple):
    step: int
    level: float
    """Where the loss was before."""


@dataclass(kw_only=True)
class Checkpoint(Callback):
    """Saves by steps, by minutes, at each new best and at the end. The newest is always kept.

    While the loss is far above where it was, it warns, and keeps a checkpoint from before.
    """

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

    def on_losses(self, ctx: Context, losses: Sequence[StepLoss]) -> None:
        for each in losses:
            if not math.isfinite(each.loss):
                return  # The run ends, and says why.
            if each.step == ctx.plan.stretch_at(each.step).first_step and not self._jump():
                self._detector.forget()
            self._detector.observe(each.step, each.loss)
            # A wild loss widens the detector's threshold, so to be over it must come right back.
            if self._warned_of and each.loss <= self._warned_of.level + self._detector.rise:
                self._warned_of = None
            if (jump := self._jump()) and each.step - jump.step + 1 == _LASTING:
                self._warned_of = jump
                self._warn(ctx, jump, f"has jumped from {jump.level:.3f} to {each.loss:,.3f}")

    def on_end(self, ctx: Context) -> None:
        if (jump := self._jump()) and jump.step < ctx.step:
            self._warn(ctx, jump, f"jumped from {jump.level:.3f}, and never came back")
        self._request(ctx)

    def on_checkpoint(self, ctx: Context) -> None:
        if not ctx.is_main or self.keep_last is None:
            return
        best = ctx.folder.checkpoints.ranked(self.metric, self.mode)[: self.keep_best]
        steps = [callback.needs_checkpoint_by() for callback in ctx.plan.callbacks.values()]
        needed = [_newest_by(ctx, step) for step in steps if step is not None]
        for checkpoint in ctx.folder.checkpoints.list()[: -max(1, self.keep_last)]:
            ctx.check_writable()
            if checkpoint in needed:
                continue
            if checkpoint not in best:
                checkpoint.delete(later=True)
            elif self.best_weights_only:
                checkpoint.drop_state()

    def needs_checkpoint_by(self) -> int | None:
        # A step's loss is that of the weights from the step before, which may be the bad ones.
        return jump.step - 2 if (jump := self._jump()) else None

    def checkpoints_held(self, plan: Plan) -> int:
        if self.keep_last is None:
            return math.ceil(plan.steps / self.every) if self.every and plan.steps else 3
        return max(1, self.keep_last) + self.keep_best + 1  # One is written before another goes.

    def state_dict(self) -> dict[str, Any]:
        warned_of = list(self._warned_of) if self._warned_of else None
        return self._detector.state_dict() | {"warned_of": warned_of}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detector.load_state_dict(state)
        self._warned_of = _Jump(*state["warned_of"]) if state.get("warned_of") else None

    def check(self, plan: Plan) -> Iterator[Finding]:
        key = plan.key_of(self)
        if self.every and plan.steps is not None and self.every > plan.steps:
            message = f"{self.every} never comes in a run of {plan.steps} steps."
            yield Finding(
                "warning", f"{key}.every", message, f"{key}.every={max(1, plan.steps // 4)}"
            )
        if self.keep_best and (problem := plan.unknown_metric(self.metric)):
            yield Finding("error", f"{key}.metric", problem)

    @cached_property
    def _warned_of(self) -> _Jump | None:
        """The jump that a warning told of, until the loss is back. There is none at first."""
        return None

    @cached_property
    def _detector(self) -> SpikeDetector:
        return SpikeDetector()

    def _jump(self) -> _Jump | None:
        """The earliest one from which the loss has not come back."""
        if self._warned_of or self._detector.first is None:
            return self._warned_of
        return _Jump(self._detector.first, self._detector.level)

    def _warn(self, ctx: Context, jump: _Jump, what: str) -> None:
        step = self.needs_checkpoint_by()
        others = (c for c in ctx.plan.callbacks.values() if c is not self)
        if not ctx.is_main or step is None or any(isinstance(c, Spikes) for c in others):
            return
        advice = "Try a lower optimizer.lr, or +callbacks.spikes=spikes to skip bad batches"
        if (kept := _newest_by(ctx, step)) and kept.step <= step:
            branching = ctx.plan.config.branching(kept.step)
            advice += f". Step {kept.step} is kept: to go on from there, also add {branching}"
        log.warning(f"At step {jump.step} the loss {what}. {advice}")

    def _request(self, ctx: Context) -> None:
        self._saved_at = time.monotonic()
        ctx.request_save()

    def _badness(self, value: float) -> float:
        return value if self.mode == "min" else -value


def _newest_by(ctx: Context, step: int) -> SavedCheckpoint | None:
    """The newest checkpoint that can be resumed from `step` or earlier, or else the oldest."""
    whole = [c for c in ctx.folder.checkpoints.list() if (c.path / "state.json").exists()]
    earlier = [checkpoint for checkpoint in whole if checkpoint.step <= step]
    return earlier[-1] if earlier else next(iter(whole), None)
