"""lm-eval's tasks. It makes the prompts and marks the answers, and Treadle runs the model."""

from __future__ import annotations

import contextlib
import io
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from treadle import (
    ItemResult,
    LocalPath,
    Refused,
    Task,
    TaskResult,
    did_you_mean,
    import_extra,
)

if TYPE_CHECKING:
    from treadle import Scorer

_RATIOS = ("mean", "perplexity", "weighted_perplexity", "bits_per_byte")
"""The aggregations that `ItemResult` can express."""


@dataclass(kw_only=True)
class LMEval(Task):
    """A task or group of EleutherAI's lm-evaluation-harness. It needs the `lm-eval` extra.

    The metrics are the task's own. One under a filter is called `FILTER/METRIC`. A group's are over
    all of its tasks' items, unless it says otherwise.
    """

    name: str | None = None
    """Its name in lm-eval's catalogue."""
    path: LocalPath | None = None
    """Instead of `name`: a task's YAML file. It can run code, as any task of lm-eval can."""
    shots: Annotated[int, Field(ge=0)] | None = None
    """How many solved examples come before each item. The default is the task's own."""
    seed: int = 1234
    """Decides which are drawn. The default is lm-eval's."""
    limit: Annotated[int, Field(ge=1)] | None = None
    """Use only this many items, from the start of each task."""

    def __post_init__(self) -> None:
        if (self.name is None) == (self.path is None):
            raise ValueError("give either name or path.")

    def load(self) -> None:
        self._loaded  # noqa: B018

    def metric_names(self) -> Sequence[str]:
        names = (
            _name(metric, pipeline.name)
            for task in self._loaded["tasks"].values()
            for pipeline in task._filters
            for metric in task.aggregation()
        )
        return list(dict.fromkeys(names))

    def score(self, scorer: Scorer) -> TaskResult:
        from lm_eval.evaluator import evaluate

        from treadle_plugins.tasks.harness_model import HarnessModel

        model = HarnessModel(scorer)
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(self.seed)
        with _seeded(), contextlib.redirect_stderr(io.StringIO()):  # It draws progress bars.
            found = evaluate(model, self._loaded, limit=self.limit, bootstrap_iters=0)
        items = [
            item
            for name, samples in found["samples"].items()
            for item in _items(name, self._loaded["tasks"][name], samples, model.cut_prompts)
        ]
        return TaskResult(items, self._totals(found["results"], items))

    def _totals(self, results: dict[str, Any], items: Sequence[ItemResult]) -> dict[str, float]:
        """lm-eval's own figures, where the items don't give them."""
        own = results.get(next(iter(self._loaded["groups"] or self._loaded["tasks"])), {})
        if not self._loaded["groups"] and len(self._loaded["tasks"]) > 1:
            return {}  # A tag, for which it has no figures.
        totals = {}
        for key, value in own.items():
            name = _name(*key.split(",", 1)) if "," in key else None
            if name is None or not isinstance(value, int | float):
                continue
            marked = [item for item in items if name in item.values]
            weight = sum(item.weights.get(name, 1) for item in marked)
            ratio = sum(item.values[name] for item in marked) / weight if weight else math.nan
            expected = math.log(value) if name.endswith("perplexity") and value > 0 else value
            if not math.isclose(ratio, expected, rel_tol=1e-6, abs_tol=1e-9):
                totals[name] = float(value)
        return totals

    @cached_property
    def _loaded(self) -> Any:
        label = self.name or str(self.path)
        if self.path is not None and not Path(self.path).is_file():
            raise Refused(f"task: there is no file {self.path}.")
        purpose = f"'{label}' is no file or plugin. As a task of lm-eval, it"
        import_extra("lm_eval", "lm-eval", purpose if self.name else label)
        from lm_eval.tasks import TaskManager

        manager = TaskManager(include_defaults=self.path is None)
        if self.name is not None and self.name not in manager.all_tasks:
            hint = did_you_mean(self.name, manager.all_tasks)
            hint = hint if hint.startswith("Did") else "`lm-eval ls tasks` lists its names."
            raise Refused(f"task: '{label}' is no file, plugin or task of lm-eval. {hint}")
        try:
            with _seeded():
                loaded = manager.load([label])
        except Exception as error:  # Its tasks run code of their own, and download their data.
            cause = f"{type(error).__name__}: {error}"
            raise Refused(f"task: lm-eval can't load {label}. {cause}") from None
        for name, task in loaded["tasks"].items():
            self._configure(name, task)
        return loaded

    def _configure(self, name: str, task: Any) -> None:
        writing = task.get_config("generation_kwargs") or {}
        samples = writing.get("do_sample", float(writing.get("temperature", 0)) > 0)
        for is_so, what in (
            (getattr(task, "UNSAFE_CODE", False), "runs the code that a model writes"),
            (getattr(task, "MULTIMODAL", False), "needs images or sound"),
            (samples, "samples its answers, and Treadle's are greedy"),
        ):
            if is_so:
                raise Refused(f"task: {name} {what}. Export the model, and run lm-eval on that.")
        shots = task.get_config("num_fewshot")
        if self.shots and shots == 0:
            raise Refused(f"task.shots: lm-eval's {name} takes no examples. Leave it out.")
        task.set_config(key="num_fewshot", value=(shots or 0) if self.shots is None else self.shots)


def _name(metric: str, pipeline: str) -> str:
    return metric if pipeline == "none" else f"{pipeline}/{metric}"


def _items(name: str, task: Any, samples: list[Any], cut: set[str]) -> Iterator[ItemResult]:
    """lm-eval logs each item once for each of its filters."""
    by_item = defaultdict(list)
    for sample in samples:
        by_item[sample["doc_id"]].append(sample)
    kinds = {metric: getattr(way, "__name__", "") for metric, way in task.aggregation().items()}
    for number, own in by_item.items():
        values, weights = {}, {}
        for sample in own:
            for metric in sample["metrics"]:
                if (kind := kinds.get(metric)) not in _RATIOS:
                    continue
                key, value = _name(metric, sample["filter"]), sample[metric]
                if kind in ("weighted_perplexity", "bits_per_byte"):
                    value, weights[key] = value
                scale = {"mean": 1, "bits_per_byte": -1 / math.log(2)}.get(kind, -1)
                values[key] = float(value) * scale
        details = {
            "where": f"{name}, document {number}",
            "answer": own[0]["target"],
            "responses": own[0]["resps"],
            "cut": any(arguments[0] in cut for arguments in own[0]["arguments"]),
        }
        yield ItemResult(values=values, weights=weights, details=details)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle with the global generators. These are the seeds that lm-eval sets."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(1234)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
