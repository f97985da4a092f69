"""Mirrors a run to Weights & Biases."""

import os
from dataclasses import dataclass
from typing import Any

from treadle import Callback, Context


@dataclass(kw_only=True)
class WandB(Callback):
    """Mirrors the config and metrics.jsonl to an offline W&B run in the run folder."""

    project: str = "treadle"

    def on_start(self, ctx: Context) -> None:
        self._run: Any = None
        if ctx.is_main:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            os.environ.setdefault("WANDB_SILENT", "true")
            import wandb

            config = ctx.plan.config.tree
            self._run = wandb.init(
                project=self.project, dir=ctx.folder.path, config=config, mode="offline"
            )
            self._run.define_metric("*", step_metric="step")

    def on_log(self, ctx: Context) -> None:
        if self._run:
            self._run.log({"step": ctx.step, **ctx.metrics})

    def on_close(self, ctx: Context) -> None:
        if self._run:
            self._run.finish()
