"""Takes a run back to before a loss spike, and past the batches that caused it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from treadle import Callback, Context, Failed, StepLoss
from treadle_plugins.callbacks.spike_detector import SpikeDetector


@dataclass(kw_only=True)
class Spikes(Callback):
    """When the loss spikes or isn't finite, rolls back to a checkpoint and skips those batches.

    The decision is recorded in the run's `skips.json`, which every resume and replay follows.
    """

    rise: Annotated[float, Field(gt=0)] = 0.5
    """A spike is at least this far above the recent loss."""
    deviations: Annotated[float, Field(gt=0)] = 8.0
    """And at least this many times the loss's usual noise above it."""
    before: Annotated[int, Field(ge=0)] = 5
    """Steps before a spike whose batches are skipped too, since a bad update shows only later."""
    patience: Annotated[int, Field(ge=1)] = 20
    """The most steps for which to watch a spike. The batches of all its steps are skipped."""
    rollbacks: Annotated[int, Field(ge=0)] = 5
    """How many roll-backs a run may have. A further spike fails it."""

    def __post_init__(self) -> None:
        self._detector = SpikeDetector(rise=self.rise, deviations=self.deviations)
        self._suspects: list[list[int]] = []
        """The step and first sample of the last `before` healthy steps, and of all high ones."""
        self._highest = 0.0
        self._next_step = 1

    def on_start(self, ctx: Context) -> None:
        self._next_step = ctx.step + 1

    def on_losses(self, ctx: Context, losses: Sequence[StepLoss]) -> None:
        for each in losses:
            first, level = self._detector.first, self._detector.level
            self._next_step = each.step + 1
            stretch = ctx.plan.stretch_at(each.step)
            if each.step == stretch.first_step:  # Another mix or length has another level of loss.
                self._detector.forget()
                self._suspects, level = [], math.nan
            if not self._detector.observe(each.step, each.loss):
                if first is not None:  # The spike ended with the step before.
                    self._roll_back(ctx, first, level, each.samples.start)
                self._suspects.append([each.step, each.samples.start])
                del self._suspects[: max(0, len(self._suspects) - self.before)]
                continue
            first = each.step if first is None else first
            self._suspects.append([each.step, each.samples.start])
            self._highest = max(self._highest, each.loss) if math.isfinite(each.loss) else math.inf
            has_lasted = each.step - first + 1 >= self.patience
            if has_lasted or each.step == stretch.last_step or not math.isfinite(each.loss):
                self._roll_back(ctx, first, level, each.samples.stop)

    def _roll_back(self, ctx: Context, first: int, level: float, stop: int) -> None:
        """This doesn't return: the run fails, or starts again from a checkpoint."""
        (earliest, start), (last, _) = self._suspects[0], self._suspects[-1]
        done = len(ctx.skipped)
        if math.isfinite(self._highest):
            what = f"The loss rose from {level:.3f} to {self._highest:,.3f} at step {first}"
        else:
            what = f"The loss stopped being finite at step {last}"
        if done >= self.rollbacks:
            key = ctx.plan.key_of(self)
            raise Failed(f"{what}, after {done} roll-back(s). {_advice(ctx, earliest, key)}")
        reason = f"{what}, so the batches of steps {earliest} to {last} are skipped."
        ctx.say(f"{reason} Rolling back.")
        ctx.skip_samples(range(start, stop), reason)

    def needs_checkpoint_by(self) -> int:
        return (self._suspects[0][0] if self._suspects else self._next_step) - 1

    def state_dict(self) -> dict[str, Any]:
        return self._detector.state_dict() | {"suspects": self._suspects, "highest": self._highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detector.load_state_dict(state)
        self._suspects, self._highest = state["suspects"], state["highest"]


def _advice(ctx: Context, earliest: int, key: str) -> str:
    advice = "Spikes that keep coming usually mean that optimizer.lr is too high: lower it"
    healthy = [c.step for c in ctx.folder.checkpoints.list() if c.step < earliest]
    if healthy:
        advice += f", and add {ctx.plan.config.branching(healthy[-1])} to go on from there"
    return f"{advice}. If the data has more bad batches than that, raise {key}.rollbacks."
