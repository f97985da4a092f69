"""Mirrors a run to TensorBoard's event files."""

from __future__ import annotations

import importlib.util
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from treadle import Callback, Context, Finding, Plan, RunFolder, import_extra


@dataclass(kw_only=True)
class TensorBoard(Callback):
    """Writes the config, metrics and samples to `tensorboard/` in the run folder.

    A resume writes it anew from metrics.jsonl, so curves never double back.
    """

    def __post_init__(self) -> None:
        self._writer: Any = None

    def check(self, plan: Plan) -> Iterator[Finding]:
        if importlib.util.find_spec("tensorboard") is None:
            import_extra("tensorboard", "tensorboard", "The tensorboard callback")
        yield from ()

    def on_start(self, ctx: Context) -> None:
        if ctx.is_main:
            ctx.check_writable()
            self._open(ctx.folder, ctx.plan)

    def on_log(self, ctx: Context) -> None:
        if self._writer:
            self._add_row(ctx.step, ctx.metrics)

    def on_text(self, ctx: Context, name: str, text: str) -> None:
        if self._writer:
            self._add_text(ctx.step, name, text)

    def on_close(self, ctx: Context) -> None:
        if self._writer:
            self._writer.close()

    def sync(self, folder: RunFolder, plan: Plan) -> str:
        self._open(folder, plan)
        self._writer.close()
        return str(folder.path / "tensorboard")

    def _open(self, folder: RunFolder, plan: Plan) -> None:
        import_extra("tensorboard", "tensorboard", "The tensorboard callback")
        from torch.utils.tensorboard import SummaryWriter

        shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
        self._writer = SummaryWriter(folder.path / "tensorboard", flush_secs=10)
        self._add_text(0, "config", plan.config.to_yaml())
        for row in folder.iter_metrics():
            self._add_row(row.pop("step"), row)
        for text in folder.texts():
            self._add_text(text["step"], text["name"], text["text"])

    def _add_row(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def _add_text(self, step: int, name: str, text: str) -> None:
        # TensorBoard reads Markdown, in which only an indented block stays as it was written.
        self._writer.add_text(name, textwrap.indent(text, "    "), step)
