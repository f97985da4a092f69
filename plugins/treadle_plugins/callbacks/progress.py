"""Shows how training is going."""

from __future__ import annotations

import datetime
import statistics
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from treadle import Callback, Context

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

_MOST_SOURCES = 4


@dataclass(kw_only=True)
class Progress(Callback):
    """A bar with loss, tokens/s, MFU and time left, or plain lines when stderr isn't a terminal.

    With more than four sources, a validation shows their lowest, median and highest loss.
    """

    seconds: Annotated[float, Field(ge=0)] = 5.0
    """The least time between plain lines."""

    def on_start(self, ctx: Context) -> None:
        self._bar: Bar | None = None
        self._shown_at = -float("inf")
        self._paces: list[float] = []
        plan = ctx.plan
        sizes = [stretch.step_tokens for stretch in plan.stretches]
        least, most = min(sizes), max(sizes)
        tokens = f"{most:,}" if least == most else f"{least:,} to {most:,}"
        ctx.say(
            f"Training {plan.trained_count:,} parameters for {ctx.steps:,} steps of "
            f"{tokens} tokens on {plan.world_size} × {plan.hardware.name}: "
            f"{plan.layout}, {plan.precision}, micro-batch {plan.micro_batch}"
            + (", compiled (the first steps take longer)." if plan.compile else ".")
        )
        if ctx.is_main and sys.stderr.isatty():
            self._bar = _new_bar()
            self._task = self._bar.add_task("", total=ctx.steps, completed=ctx.step)
            self._bar.start()

    def on_step_end(self, ctx: Context) -> None:
        if self._bar:
            self._bar.update(self._task, completed=ctx.step)

    def on_log(self, ctx: Context) -> None:
        metrics, step = ctx.metrics, f"step {ctx.step}/{ctx.steps}"
        if "train/loss" in metrics:
            summary = self._summary(ctx)
            if self._bar:
                self._bar.update(self._task, description=summary)
            due = not self._bar and time.monotonic() - self._shown_at >= self.seconds
            if due or ctx.step == ctx.steps:
                self._shown_at = time.monotonic()
                ctx.say(f"{step}  {summary}")
        if found := _validation(metrics):
            ctx.say("  ".join([step, *found]))
        if found := [f"{k} {v:.4f}" for k, v in metrics.items() if k.startswith("bench/")]:
            ctx.say("  ".join([step, *found]))

    def on_text(self, ctx: Context, name: str, text: str) -> None:
        printable = "".join(c if c.isprintable() or c in "\n\t" else "�" for c in text)
        ctx.say(
            f"{name} at step {ctx.step}:\n" + "\n".join(f"  | {x}" for x in printable.split("\n"))
        )

    def on_close(self, ctx: Context) -> None:
        if self._bar:
            self._bar.stop()

    def _summary(self, ctx: Context) -> str:
        rate = ctx.metrics["perf/tokens_per_s"]
        # The median of recent intervals, which one that compiles or saves doesn't move.
        self._paces = [*self._paces[-8:], 1 / rate]
        tokens_left = ctx.plan.tokens_at(ctx.steps) - ctx.plan.tokens_at(ctx.step)
        left = round(tokens_left * statistics.median_low(self._paces))
        parts = [f"loss {ctx.metrics['train/loss']:.4f}", f"{rate:,.0f} tokens/s"]
        if "perf/mfu" in ctx.metrics:
            parts.append(f"MFU {ctx.metrics['perf/mfu']:.1%}")
        return "  ".join([*parts, f"{datetime.timedelta(seconds=left)} left"])


def _validation(metrics: Mapping[str, float]) -> list[str]:
    """Every `val/` metric. Many sources are summed up by the range of their losses."""
    found = {name: value for name, value in metrics.items() if name.startswith("val/")}
    losses = {
        name.removeprefix("val/loss/"): value
        for name, value in found.items()
        if name.startswith("val/loss/")
    }
    if len(losses) <= _MOST_SOURCES:
        return [f"{name} {value:.4f}" for name, value in found.items()]
    overall = {k: v for k, v in found.items() if "/".join(k.split("/")[2:]) not in losses}
    lowest, *_, highest = sorted(losses, key=losses.__getitem__)
    spread = (
        f"{len(losses):,} sources: lowest loss {losses[lowest]:.4f} ({lowest}), median "
        f"{statistics.median(losses.values()):.4f}, highest {losses[highest]:.4f} ({highest})"
    )
    return [*(f"{name} {value:.4f}" for name, value in overall.items()), spread]


def _new_bar() -> Bar:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.BarColumn(bar_width=None),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
