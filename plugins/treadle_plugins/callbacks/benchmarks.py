"""Runs tasks during training."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from treadle import Callback, Context, Finding, PathOrName, Plan, Refused, Task, find_tasks
from treadle_plugins.datasets.chats.prompting import Prompter

log = logging.getLogger("treadle")

_HIGHER_IS_BETTER = re.compile(r"bench/.+/(acc|acc_norm|ended|exact_match)")


@dataclass(kw_only=True)
class Benchmarks(Callback):
    """Scores the model on tasks, as `treadle eval --task` does, and logs `bench/TASK/METRIC`.

    The items are divided among the ranks. Training is the same as without it, bit for bit.
    """

    tasks: Sequence[PathOrName] = ()
    """Files, or the names of plugins or of lm-eval's tasks."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """For each of `tasks` that has them, such as `limit` and `shots`."""
    named: Mapping[str, Task] = field(default_factory=dict)
    """More tasks, each with its own name and settings."""
    chat_template: bool = False
    """Put each prompt into the model's chat template."""
    every: Annotated[int, Field(ge=1)] | None = None
    """Steps between scorings. By default there is one at each validation. The last step has one."""

    def on_start(self, ctx: Context) -> None:
        self._tasks  # noqa: B018
        self._warned: set[str] = set()
        plan = ctx.plan
        self._validates = plan.train.eval_tokens != 0 and len(plan.samples("validation")) > 0

    def on_step_end(self, ctx: Context) -> None:
        # After a validation is better, since that time doesn't count against the run's speed.
        validation_follows = self._validates and _is_due(ctx, ctx.plan.eval_every)
        if not validation_follows and _is_due(ctx, self.every or ctx.plan.eval_every):
            self._score(ctx)

    def on_eval(self, ctx: Context) -> None:
        if self.every is None or _is_due(ctx, self.every):
            self._score(ctx)

    def on_end(self, ctx: Context) -> None:
        self._score(ctx)  # For a run that was stopped early.

    def metric_names(self) -> Collection[str]:
        tasks = self._tasks.items()
        return [f"bench/{name}/{metric}" for name, task in tasks for metric in task.metric_names()]

    def check(self, plan: Plan) -> Iterator[Finding]:
        key = plan.key_of(self)
        if not plan.network.structure.causal:
            yield Finding(
                "error", key, "tasks need a model that predicts the next token.", f"~{key}"
            )
        if not self.tasks and not self.named:
            yield Finding("error", f"{key}.tasks", "is needed.", f"{key}.tasks=FILE_OR_NAME")
        try:
            self._tasks  # noqa: B018
        except Refused as error:
            message = str(error).removeprefix("task: ")
            message = re.sub(r"(?<![\w/.-])task\.(?=\w+[=:])", f"{key}.settings.", message)
            yield Finding("error", f"{key}.tasks", message)
        for name, other in plan.callbacks.items():
            metric = str(getattr(other, "metric", ""))
            if _HIGHER_IS_BETTER.fullmatch(metric) and getattr(other, "mode", None) == "min":
                setting = f"callbacks.{name}.mode"
                message = f"the lowest {metric} would count as the best."
                yield Finding("warning", setting, message, f"{setting}=max")
        if self.chat_template and plan.codec is not None:
            try:
                Prompter(plan.codec)
            except Refused:
                message = "the tokenizer has no chat template that can be used."
                yield Finding(
                    "error", f"{key}.chat_template", message, f"{key}.chat_template=false"
                )

    @cached_property
    def _tasks(self) -> dict[str, Task]:
        overrides = {f"task.{name}": value for name, value in self.settings.items()}
        tasks = find_tasks(list(self.tasks), overrides)
        for name, task in self.named.items():
            if tasks.setdefault(name, task) is not task:
                raise Refused(f"two tasks are called '{name}'. Rename the one in `named`.")
        for task in tasks.values():
            task.load()
        return tasks

    def _score(self, ctx: Context) -> None:
        if any(name in ctx.metrics for name in self.metric_names()):
            return  # This step has its scores.
        with ctx.unhurried():
            for name, task in self._tasks.items():
                scores = ctx.score(task, self.chat_template)
                for metric, estimate in scores.metrics.items():
                    if estimate.value is not None:
                        ctx.log({f"bench/{name}/{metric}": estimate.value})
                if scores.cut and ctx.is_main and name not in self._warned:
                    self._warned.add(name)
                    log.warning(f"{name}: {scores.cut:,} prompts or answers are cut to fit.")


def _is_due(ctx: Context, every: int) -> bool:
    return ctx.step == ctx.steps or (every > 0 and ctx.step % every == 0)
