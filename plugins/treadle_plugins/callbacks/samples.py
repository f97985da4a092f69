"""Lets the model write, now and then."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from treadle import Callback, Context, Finding, Plan


@dataclass(kw_only=True)
class Samples(Callback):
    """Continues some prompts. The text is printed, kept in texts.jsonl and sent to trackers."""

    prompts: Sequence[str] = ("",)
    """What to continue."""
    every: Annotated[int, Field(ge=1)] | None = None
    """Steps between samples. There is always one at the end."""
    max_tokens: Annotated[int, Field(ge=1)] = 64
    """The longest continuation."""
    temperature: Annotated[float, Field(ge=0)] = 0.8
    """0 always takes the likeliest token."""
    top_k: Annotated[int, Field(ge=1)] | None = 40
    """Choose only among this many of the likeliest tokens."""

    def on_step_end(self, ctx: Context) -> None:
        if self.every and ctx.step % self.every == 0 and ctx.step < ctx.steps:
            self._sample(ctx)

    def on_end(self, ctx: Context) -> None:
        self._sample(ctx)

    def check(self, plan: Plan) -> Iterator[Finding]:
        if not plan.network.structure.causal:
            key = plan.key_of(self)
            yield Finding(
                "warning", key, "an encoder can't continue text, so there are no samples."
            )

    def _sample(self, ctx: Context) -> None:
        if not ctx.plan.network.structure.causal:
            return
        for prompt in self.prompts:
            text = ctx.generate(prompt, self.max_tokens, self.temperature, self.top_k)
            ctx.log_text("sample", prompt + text)
