"""Turns points into checked runs, each with a folder of its own."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.config import identity, secrets
from treadle.config.resolved import Config, RecipeLike
from treadle.config.tree import import_path
from treadle.console import log
from treadle.errors import Refused
from treadle.job.job import Job
from treadle.plan.plan import Plan
from treadle.store.folder import RunFolder
from treadle_tools.keys import flatten, is_operational, is_under
from treadle_tools.phases import timeline
from treadle_tools.preflight import checks
from treadle_tools.sweeps.options import Options
from treadle_tools.sweeps.pruning import Prune
from treadle_tools.sweeps.results import TrialResult, read_result
from treadle_tools.sweeps.space import Point, Space


@dataclass(eq=False)
class Trial:
    point: Point
    job: Job | None
    """None if its settings were refused."""
    error: str = ""
    """Why it failed, if its folder doesn't say."""

    def result(self, metric: str) -> TrialResult:
        point = shown_point(self.point)
        if self.job is None:
            return TrialResult(point, None, "failed", message=self.error)
        found = read_result(point, self.job.folder, metric, self.job.plan.run.stages)
        if self.error and found.state not in ("done", "pruned", "diverged"):
            message = (found.state == "failed" and found.message) or self.error
            return dataclasses.replace(found, state="failed", value=None, message=message)
        return found


def shown_point(point: Point) -> Point:
    """Without secrets, for files and messages."""
    return {key: secrets.shown_as(key, value) for key, value in point.items()}


def _as_given(config: Config) -> dict[str, object]:
    """Its identity with the secrets in, by which the first release named its folders."""
    whole = {slot: secrets.reveal(node, slot) for slot, node in config.tree.items()}
    return identity.identity(whole, config.source.portable_paths)


class TrialMaker:
    """Trials lie where `treadle train` would put them, so that either reuses the other's runs.

    Those that may be pruned lie in the sweep's folder, where none is taken for a full run.
    """

    def __init__(self, recipe: RecipeLike, space: Space, options: Options) -> None:
        self.recipe, self.space, self.options = recipe, space, options
        example = space.overrides(space.extremes()[0])
        given = Config.resolve(recipe, example)
        self.example = Config.resolve(recipe, [*example, "run.dir=null"])
        self.holds_trials = options.prunes or given.dir != self.example.dir
        self.folder = given.dir if given.dir != self.example.dir else self._default_folder()
        self.extra: list[str] = []
        """Operational overrides for every trial."""
        self._prepared: dict[str, Job] = {}
        self._reported: set[str] = set()

    def _default_folder(self) -> Path:
        """The same whatever values the axes have, so that a sweep can grow."""
        swept, options = sorted(self.space.axes), self.options
        shared = {k: v for k, v in _as_given(self.example).items() if not is_under(k, swept)}
        facts: dict[str, object] = {"settings": shared, "axes": swept, "method": options.method}
        if options.method != "grid":
            facts["seed"] = options.seed
        if options.prunes or options.method == "tpe":
            facts["goal"] = [options.metric, options.mode, options.prunes]
        if self.space.pairs:
            facts["pairs"] = sorted(map(sorted, self.space.pairs))
        facts["within"] = sorted(
            line for line in self.space.fixed if is_under(line.lstrip("+~").split("=")[0], swept)
        )
        stem = self.example.dir.name.rpartition("-")[0]
        # In the first release, the signatures of URLs counted in the hash.
        older, own = (
            self.example.dir.with_name(f"{stem}-sweep-{identity.digest(each)}")
            for each in (facts, identity.without_secrets_in(facts))
        )
        return older if older.exists() else own

    def make(self, point: Point) -> Trial:
        """A trial whose settings pass preflight."""
        config = self.config(point)
        try:
            job = Job(config)
            self._check(job)
        except Refused as error:
            raise _naming(point, error) from None
        return Trial(point, job)

    def prepare(self, trial: Trial) -> None:
        """Prepare its data, unless a scheduler's job will, and check it against that."""
        job = trial.job
        if job is None or job.plan.launcher.submits:
            return
        tree = job.config.tree
        key = json.dumps([tree["data"], tree["tokenizer"], tree["model"], tree["run"]["cache"]])
        try:
            if alike := self._prepared.get(key):
                job.plan = job.plan.replace(codec=alike.plan.codec, prepared=alike.plan.prepared)
                job.fingerprints = alike.fingerprints
            else:
                self._quietly(job, prepare=True)
                self._prepared[key] = job
            self._check(job)
        except Refused as error:
            raise _naming(trial.point, error) from None

    def config(self, point: Point) -> Config:
        lines = [*self.space.overrides(point), *self.extra, "run.dir=null"]
        try:
            config = Config.resolve(self.recipe, lines)
        except Refused as error:
            raise _naming(point, error) from None
        run, name = config.tree["run"], config.dir.name
        if self.holds_trials:
            stem = self.folder / f"{name.rpartition('-')[0]}-"
            name = Path(identity.folder(stem, _as_given(config))).name
        # These don't change a run's hash, yet each of their values is a trial.
        operational = [key for key in point if is_operational(config.tree, key)]
        if apart := {k: v for k, v in flatten(config.tree).items() if is_under(k, operational)}:
            name += f"-{identity.digest(apart)}"
        run["dir"] = str((self.folder if self.holds_trials else config.dir.parent) / name)
        if remote := config.run.remote:
            run["remote"] = secrets.conceal(f"{remote.rstrip('/')}/{name}", "run.remote")
        run["group"] = run["group"] or self.folder.name
        if self.options.prunes:
            goal = Prune(metric=self.options.metric, mode=self.options.mode)
            target = import_path(Prune)
            config.tree["callbacks"]["prune"] = {"_target_": target, **dataclasses.asdict(goal)}
        shown = [secrets.shown_override(line) for line in self.space.overrides(point)]
        source = dataclasses.replace(config.source, overrides=shown)
        return Config(config.tree, source, config.sources_in)

    def _check(self, job: Job) -> None:
        if job.plan.launcher.replica() is not None:
            raise Refused("launcher: a sweep starts its own processes, so run it once, by itself.")
        self._quietly(job, prepare=False)
        if "train" not in job.plan.run.stages:
            raise Refused("run.stages: a sweep's trials must train.")
        if problem := job.plan.unknown_metric(self.options.metric):
            raise Refused(f"--metric: {problem}")

    def _quietly(self, job: Job, prepare: bool) -> None:
        """Check, but give each warning once for the whole sweep."""

        def is_new(record: object) -> bool:
            text = str(getattr(record, "msg", record))
            known = text in self._reported
            self._reported.add(text)
            return not known

        log.addFilter(is_new)
        try:
            job.prepare() if prepare else job.check()
        finally:
            log.removeFilter(is_new)

    def fewest_gpus(self, at_least: int, count: int) -> int:
        """The smallest even share of this machine's GPUs that the first trial can run on."""
        for share in range(max(1, at_least), count):
            if count % share == 0:
                plan = Job(self.example.override([f"launcher.devices={share}"])).plan
                if all(finding.level != "error" for finding in checks.run(plan)):
                    return share
        return count


def with_size(result: TrialResult, plan: Plan) -> TrialResult:
    """FLOPs = the model's FLOPs for a token, forward and backward, × the tokens trained on."""
    if plan.codec is None and result.folder and result.folder.prepared():
        plan = Plan.open(result.folder)  # Only a fitted tokenizer knows the size of its vocabulary.
    flops = timeline.flops_by(plan, result.step or plan.steps) if plan.steps else None
    return dataclasses.replace(result, parameters=plan.parameter_count, flops=flops)


def distinct(trials: Sequence[Trial]) -> list[Trial]:
    """Without those that only spell an earlier one differently, as 0.001 does 1e-3."""
    by_folder: dict[RunFolder | Trial, Trial] = {}
    for trial in trials:
        by_folder.setdefault(trial.job.folder if trial.job else trial, trial)
    return list(by_folder.values())


def _naming(point: Point, error: Refused) -> Refused:
    if str(error).startswith("--metric"):
        return error
    return Refused(f"In the trial {' '.join(f'{k}={v}' for k, v in point.items())}:\n{error}")
