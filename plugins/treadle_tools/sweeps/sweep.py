"""A sweep from its arguments to its ranked results."""

from __future__ import annotations

import dataclasses
import json
import shlex
from collections.abc import Sequence

from treadle.config.recipe import Recipe
from treadle.config.resolved import RecipeLike, load_recipe
from treadle.config.secrets import shown_override
from treadle.console import log
from treadle.contracts.hardware import Hardware
from treadle.errors import Refused
from treadle.files import write_json, write_text
from treadle.plan.plan import Plan
from treadle.store import lease
from treadle_tools.api.arguments import recipe_name
from treadle_tools.keys import is_under
from treadle_tools.sweeps import results, search
from treadle_tools.sweeps.capacity import Capacity, visible_gpus
from treadle_tools.sweeps.options import DEFAULT_TRIALS, MOST_TRIALS, Options
from treadle_tools.sweeps.results import TrialResult
from treadle_tools.sweeps.runner import Runner
from treadle_tools.sweeps.space import Interval, Point, Space
from treadle_tools.sweeps.trials import Trial, TrialMaker, distinct, shown_point, with_size

FORMAT = 1
_SCHEDULED_AT_ONCE = 32
_PER_BYTE = "val/bits_per_byte"
_PROCESS = 2**29
"""Bytes that a rank takes besides its tensors."""


class Sweep:
    """Making one checks every trial's settings, and writes nothing."""

    def __init__(self, recipe: RecipeLike, lines: Sequence[str], options: Options) -> None:
        self.name, self.options = recipe_name(recipe), options
        self.space = space = Space.parse(load_recipe(recipe)[0], lines, options.pair)
        self.total = _count(space, options)
        self.maker = TrialMaker(recipe, space, options)
        self.folder = self.maker.folder
        self.options = self.maker.options = self._with_comparable_metric(options)
        self.capacity = self._capacity()
        self._points = self._stored_points()
        if options.locked:
            from treadle.job.job import Job
            from treadle_tools.provenance import lock

            lock.enforce(Job(self.maker.example), self.name, swept=list(space.axes))
        points = [point for point in self._points if point in space][: self.total]
        self._examples: list[Trial] = []
        if options.method == "tpe":
            search.import_optuna()
            self._examples = [self.maker.make(point) for point in space.extremes()]
            self.trials = [self._suggested(point) for point in points]
            return
        if options.method == "grid":
            points = space.grid()
        while len(points) < self.total and (
            point := search.random_point(space, options.seed, len(points), points)
        ):
            points.append(point)
        log.info(f"Checking {len(points):,} trials.")
        self.trials = distinct([self.maker.make(point) for point in points])
        self.total = len(self.trials)

    def run(self) -> int:
        """Run what is left, write the results, and return the signal that stopped it, or 0."""
        begun = [trial for trial in self.trials if trial.job and trial.job.folder.exists()]
        for trial in [self._examples[0], *begun] if self._examples else self.trials:
            self.maker.prepare(trial)
        with lease.hold(self.folder):
            self._save_points()
            runner = Runner(self.capacity, self.folder / "logs", self.options.metric, self.total)
            stopped_by = runner.run(self.trials, self._next)
            self._write_results()
        return stopped_by

    def results(self) -> list[TrialResult]:
        """Best first."""
        found = []
        for trial in self.trials:
            result = trial.result(self.options.metric)
            found.append(with_size(result, trial.job.plan) if trial.job else result)
        return results.ranked(found, self.options)

    def best_command(self, ranked: Sequence[TrialResult]) -> str | None:
        """What trains the best trial as a run of its own. A `Recipe` object has no such command."""
        if not ranked or ranked[0].state != "done" or isinstance(self.maker.recipe, Recipe):
            return None
        lines = self.space.overrides(ranked[0].settings)
        places = ("run.dir=", "run.remote=")  # These hold the whole sweep.
        kept = [shown_override(line) for line in lines if not line.startswith(places)]
        return shlex.join(["treadle", "train", self.name, *kept])

    def _with_comparable_metric(self, options: Options) -> Options:
        """Loss is per token, so trials with different tokenizers are ranked by bits per byte."""
        if options.metric != "val/loss" or not self._tokenizers_differ():
            return options
        reason = "The trials' tokenizers differ, and loss is per token, so it can't compare them."
        plan = Plan.of(self.maker.example)
        if not plan.objective.causal or plan.unknown_metric(_PER_BYTE):
            log.warning(reason)
        elif options.metric_is_given:
            log.warning(f"{reason} Try: --metric {_PER_BYTE}")
        else:
            log.info(f"{reason} They are ranked by {_PER_BYTE}.")
            return dataclasses.replace(options, metric=_PER_BYTE)
        return options

    def _tokenizers_differ(self) -> bool:
        """A swept model counts too, as a pretrained one brings its tokenizer."""
        if not any(is_under(key, ["tokenizer", "model"]) for key in self.space.axes):
            return False
        tokenizers = [self.maker.config(point).tree["tokenizer"] for point in self.space.extremes()]
        return any(each != tokenizers[0] for each in tokenizers)

    def _next(self) -> Trial | None:
        if len(self.trials) >= self.total:
            return None
        past = [  # With their points as given: a result's are without secrets.
            dataclasses.replace(trial.result(self.options.metric), settings=trial.point)
            for trial in self.trials
        ]
        if (point := search.tpe_point(self.space, self.options, self.total, past)) is None:
            return None
        self.trials.append(trial := self._suggested(point))
        self._save_points()
        return trial

    def _suggested(self, point: Point) -> Trial:
        """Values that are each valid may clash, which the search then learns to avoid."""
        try:
            return self.maker.make(point)
        except Refused as error:
            return Trial(point, None, str(error).splitlines()[-1])

    def _capacity(self) -> Capacity:
        plan, asked = Plan.of(self.maker.example), self.options.parallel
        # The more trials that run at once, the less each suggestion knows.
        useful = max(1, self.total // 4) if self.options.method == "tpe" else self.total
        if plan.launcher.submits:
            return Capacity(asked or min(useful, _SCHEDULED_AT_ONCE))
        if plan.hardware.kind == "cpu":
            self.maker.make(self.space.extremes()[0])  # Only a sound plan has an estimate.
            memory = plan.memory()
            by_cores = Hardware.host_cores() // plan.world_size
            fitting = min(by_cores, memory.available // (memory.total + _PROCESS))
            return Capacity(min(asked or min(useful, max(1, fitting)), self.total))
        count, each = plan.hardware.count, plan.world_size
        if plan.launcher.devices == "auto" and "launcher.devices" not in self.space.axes:
            each = self.maker.fewest_gpus(count // (asked or useful), count)
            self.maker.extra.append(f"launcher.devices={each}")
        crowded = asked is not None and asked * each > count
        return Capacity(asked or min(useful, count), visible_gpus(count), share_gpus=crowded)

    def _stored_points(self) -> list[Point]:
        file = self.folder / "sweep.json"
        if not file.exists():
            if self.folder.is_file() or any(self.folder.glob("[!.]*")):
                raise Refused(f"run.dir: {self.folder} exists and is not a sweep. Choose another.")
            return []
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] > FORMAT:
                raise Refused(f"{file} was written by a newer Treadle. Upgrade to open it.")
            points = [{str(k): str(v) for k, v in point.items()} for point in stored["points"]]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Refused(
                f"{file} is damaged. Move the sweep's folder away to start over."
            ) from None
        order = list(self.space.axes)
        return [{k: p[k] for k in order} if p.keys() == {*order} else p for p in points]

    def _save_points(self) -> None:
        self._points += [trial.point for trial in self.trials if trial.point not in self._points]
        runs = [str(trial.job.folder.path) for trial in self.trials if trial.job]
        fixed = [shown_override(line) for line in self.space.fixed]
        points = [shown_point(point) for point in self._points]
        facts = {"recipe": self.name, "fixed": fixed, "method": self.options.method}
        record = {"format": FORMAT, **facts, "points": points, "runs": runs}
        write_json(self.folder / "sweep.json", record)

    def _write_results(self) -> None:
        from treadle_tools.reports.page import write_page
        from treadle_tools.reports.summary import Summary
        from treadle_tools.sweeps import ranking

        if not (found := self.results()):
            return
        metric, axes = self.options.metric, self.space.axes
        write_text(self.folder / "results.csv", results.to_csv(found, metric))
        logarithmic = {key for key, axis in axes.items() if isinstance(axis, Interval) and axis.log}
        paths = [trial.folder.path for trial in found if trial.folder and trial.folder.exists()]
        opening = ranking.section(found, metric, self.best_command(found), logarithmic, paths)
        runs = [Summary.read(path) for path in paths]
        write_page(self.folder / "report.html", self.folder.name, runs, opening)


def _count(space: Space, options: Options) -> int:
    if not space.axes:
        raise Refused(
            "There is nothing to sweep. Give a key several values, as in optimizer.lr=1e-3,3e-3. "
            "For a key that takes a list, write [a,b],[c,d] or choice(a,b)."
        )
    if options.method == "grid":
        for key, axis in space.axes.items():
            if isinstance(axis, Interval):
                raise Refused(f"{key}: a grid can't cover an interval. Add --method random or tpe.")
        if options.trials is not None:
            raise Refused("--trials: a grid runs every combination. Add --method random or tpe.")
    wanted = space.size if options.method == "grid" else options.trials or DEFAULT_TRIALS
    count = int(min(space.size, wanted))
    if count > MOST_TRIALS and not options.allow_large:
        raise Refused(
            f"This sweep has {count:,} trials, and more than {MOST_TRIALS:,} need --allow-large. "
            "To try only some of a grid: --method random --trials 50"
        )
    return count
