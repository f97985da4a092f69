"""Puts a trial's subject in a tiny recipe, and runs that in the ways that checks compare."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from treadle import tools
from treadle.config.recipe import Recipe
from treadle.config.resolved import Config
from treadle.contracts.hardware import Hardware
from treadle.errors import Refused
from treadle.job.job import Job
from treadle.plan.plan import Plan
from treadle.store.folder import RunFolder
from treadle_tools.conformance.ranks import run_job
from treadle_tools.conformance.report import Skip
from treadle_tools.conformance.trial import Trial

STEPS, MIDDLE = 6, 3
SECONDS = 300
"""The longest that a run may take."""
CALLBACK = "trial"
"""What a callback on trial is called in the recipe."""

_SLOTS = {
    "dataset": "data", "callback": "callbacks", "adapter": "model.adapter",
    "filter": "data.filters.trial",
}  # fmt: skip
_SHORT = (
    f"train.steps={STEPS}", "train.seq_len=16", "train.global_batch=6", "train.micro_batch=6",
    "train.log_every=1", "train.eval_every=2", "train.eval_tokens=96", "train.compile=false",
    "train.timeout=60", "run.stages=prepare,train", "launcher.devices=1", "launcher.nodes=1",
    "+launcher.env.CUDA_VISIBLE_DEVICES=''",
)  # fmt: skip


class Bench:
    def __init__(self, trial: Trial, kind: str, target: Any, folder: Path) -> None:
        self.trial, self.kind, self.folder = trial, kind, folder
        self.target = target
        """The subject's class."""
        self.slot = _SLOTS.get(kind, kind)
        self.overrides = list(trial.overrides)
        self.given = True
        """Whether the trial is the package's, and not just the defaults."""
        self.failed: set[str] = set()
        """The checks that have failed so far."""
        self._runs: dict[str, RunFolder | None] = {}

    @cached_property
    def recipe(self) -> Recipe:
        if isinstance(self.trial.subject, Recipe):
            return self.trial.subject
        if self.kind in ("stage", "command", "task"):  # They fill no slot.
            return partners(True)
        causal = self.target.causal if self.kind == "objective" else True
        if self.kind == "model":
            causal = self.job(recipe=self._among(partners(True))).plan.network.structure.causal
        return self._among(partners(causal))

    def _among(self, others: Recipe) -> Recipe:
        subject: Any = self.trial.subject
        if self.kind == "adapter":
            return tools.load("partners")(True, subject)  # type: ignore[no-any-return]
        if self.kind == "filter":
            return tools.load("filter_partners")(subject, self.folder)  # type: ignore[no-any-return]
        if self.kind == "callback":
            from treadle_tools.conformance.probe import Probe

            subject = {**dict(others.callbacks), CALLBACK: subject, "probe": Probe()}  # type: ignore[arg-type]
        return others.replace(**{self.slot: subject})

    def job(self, *overrides: str, name: str = "unrun", recipe: Recipe | None = None) -> Job:
        """A job on the CPU, which is not checked yet."""
        places = {"dir": self.folder / name, "cache": self.folder / "cache"}
        paths = [f"run.{key}={json.dumps(str(p), ensure_ascii=False)}" for key, p in places.items()]
        saves = [] if self.kind == "recipe" else [f"callbacks.checkpoint.every={MIDDLE}"]
        lines = [*_SHORT, *saves, *self.overrides, *overrides, *paths]
        return on_cpu(Config.resolve(recipe or self.recipe, lines))

    @contextlib.contextmanager
    def without(self, prefix: str) -> Iterator[None]:
        """Leave out the trial's overrides of a slot, while another plugin fills it."""
        kept = self.overrides
        self.overrides = [line for line in kept if not line.lstrip("+~").startswith(prefix)]
        try:
            yield
        finally:
            self.overrides = kept

    @cached_property
    def plan(self) -> Plan:
        """The plan of `straight`, checked and prepared."""
        job = self.job()
        job.check()
        job.prepare()
        return job.plan

    def fresh(self) -> Any:
        """A new instance of the subject."""
        if self.kind == "filter":
            return self.plan.config.build("data").filters["trial"]
        built = self.plan.config.build(self.slot)
        return built[CALLBACK] if self.kind == "callback" else built

    def straight(self) -> RunFolder:
        """A run from start to end, by default in one process."""
        return self.train("straight")

    def train(self, name: str, *overrides: str, recipe: Recipe | None = None) -> RunFolder:
        """Run once for each `name`. If preflight refuses the overrides, the check is skipped."""
        return self._once(name, lambda: self._run(name, overrides, recipe))

    def resume(
        self, name: str, source: RunFolder, *overrides: str, recipe: Recipe | None = None
    ) -> RunFolder:
        """Finish a copy of `source` that has lost all that came after its middle checkpoint."""

        def finish() -> RunFolder:
            copy = RunFolder(shutil.copytree(source.path, self.folder / name, symlinks=True))
            for checkpoint in copy.checkpoints.list():
                if checkpoint.step > MIDDLE:
                    checkpoint.delete()
            if not any(not c.manifest["final"] for c in copy.checkpoints.list()):
                raise Skip(f"the run kept no checkpoint from step {MIDDLE} or before to resume.")
            copy.update_status(state="stopped", step=MIDDLE, stages=[])
            return self._run(name, overrides, recipe)

        return self._once(name, finish)

    def _once(self, name: str, work: Callable[[], RunFolder]) -> RunFolder:
        if name not in self._runs:
            self._runs[name] = None
            self._runs[name] = work()
        if (folder := self._runs[name]) is None:
            raise Skip("it needs a run that an earlier check could not finish.")
        return folder

    def _run(self, name: str, overrides: Sequence[str], recipe: Recipe | None) -> RunFolder:
        job = self.job(*overrides, name=name, recipe=recipe)
        try:
            job.check()
        except Refused as error:
            if overrides:
                raise Skip(f"preflight refuses {' '.join(overrides)}: {error}") from None
            raise
        return run_job(job, self.folder / f"{name}.log", SECONDS)


def partners(causal: bool) -> Recipe:
    """A tiny recipe of installed plugins, for a causal objective or the other kind."""
    return tools.load("partners")(causal)  # type: ignore[no-any-return]


def on_cpu(config: Config, job: type[Job] = Job, dry_run: bool = False) -> Job:
    cpu = Hardware(kind="cpu", name="CPU", memory=psutil.virtual_memory().total)
    return job(config, hardware=cpu, dry_run=dry_run)
