"""Records where a few steps spend their time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from treadle import Callback, Context, Finding, Plan


@dataclass(kw_only=True)
class Profiler(Callback):
    """Writes a Chrome trace and a table of the costliest operators to `profile/` in the run folder.

    Open the trace in Perfetto or chrome://tracing.
    """

    skip: Annotated[int, Field(ge=0)] = 5
    """Steps to let pass after each start or resume, for compilation and caches to settle."""
    steps: Annotated[int, Field(ge=1)] = 3
    """Steps to record."""
    ranks: Sequence[int] = (0,)
    """The ranks that record."""
    memory: bool = False
    """Record allocations too."""
    stacks: bool = False
    """Record each operator's Python stack, which makes the trace much larger."""

    def check(self, plan: Plan) -> Iterator[Finding]:
        key = plan.key_of(self)
        if plan.steps is not None and self.skip >= plan.steps:
            message = f"a run of {plan.steps} steps ends before anything is recorded."
            yield Finding("warning", f"{key}.skip", message, f"{key}.skip={plan.steps // 2}")
        if absent := [rank for rank in self.ranks if not 0 <= rank < plan.world_size]:
            message = f"there is no rank {absent[0]} among {plan.world_size}."
            yield Finding("warning", f"{key}.ranks", message, f"{key}.ranks=0")

    def on_start(self, ctx: Context) -> None:
        self._profile: Any = None
        self._after = ctx.step + self.skip
        self.on_step_end(ctx)

    def on_step_end(self, ctx: Context) -> None:
        if self._profile and ctx.step in (self._after + self.steps, ctx.steps):
            self._save(ctx)
        elif ctx.step == self._after < ctx.steps and ctx.rank in self.ranks:
            from torch.profiler import ProfilerActivity, profile

            on_gpu = [ProfilerActivity.CUDA] if ctx.fabric.device.type == "cuda" else []
            self._profile = profile(
                activities=[ProfilerActivity.CPU, *on_gpu],
                record_shapes=True,
                profile_memory=self.memory,
                with_stack=self.stacks,
            )
            self._profile.start()

    def on_close(self, ctx: Context) -> None:
        if self._profile:
            self._save(ctx)

    def _save(self, ctx: Context) -> None:
        import torch

        profile, self._profile = self._profile, None
        on_gpu = ctx.fabric.device.type == "cuda"
        stem = ctx.folder.path / "profile" / f"steps-{self._after + 1}-{ctx.step}-rank-{ctx.rank}"
        with ctx.unhurried():
            if on_gpu:
                torch.cuda.synchronize()
            profile.stop()
            ctx.check_writable()
            stem.parent.mkdir(exist_ok=True)
            profile.export_chrome_trace(f"{stem}.json")
            order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
            table = profile.key_averages().table(sort_by=order, row_limit=40)
            stem.with_suffix(".txt").write_text(table, encoding="utf-8")
        ctx.say(f"The profile is in {stem.parent}")
