"""Checks of a task. It scores tiny models with random weights."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from treadle.config.resolved import Config
from treadle.config.schema import Type
from treadle.config.tree import plain
from treadle.contracts.task import Task, TaskResult
from treadle.plan.plan import Plan
from treadle_tools.benchmarking.choosing import find_tasks
from treadle_tools.benchmarking.passes import Passes
from treadle_tools.benchmarking.scorer import Completion, Likelihood, Scorer
from treadle_tools.conformance.bench import SECONDS, Bench, on_cpu
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.ranks import spawn
from treadle_tools.conformance.report import Fault, Skip
from treadle_tools.inference.trained import Trained

_SEED_IT = "Draw from `random.Random(self.seed)`, and sort what comes from a set or a folder."


def loads(bench: Bench) -> None:
    names = _loaded(*_subject(bench)).metric_names()
    if isinstance(names, str) or not names:
        raise Fault(f'`metric_names` gives {names!r}. Return a list of names, such as ["acc"].')


def declares_its_metrics(bench: Bench) -> None:
    task = _loaded(*_subject(bench))
    result = task.score(_Recording(_config(bench)))
    if not isinstance(result, TaskResult) or not result.items:
        raise Fault("`score` must return a `TaskResult` with at least one item.")
    given = {name for item in result.items for name in item.values} | set(result.totals)
    if given != set(task.metric_names()):
        raise Fault(f"`score` gives {sorted(given)}, which is what `metric_names` must list.")
    for item in result.items:
        if stray := item.weights.keys() - item.values.keys():
            raise Fault(f"an item has a weight for '{min(stray)}', but no value.")


def scores_alike_each_time(bench: Bench) -> None:
    outcomes = []
    for seed in (1, 2):
        with runs.global_seed(seed):
            task = _loaded(*_subject(bench))
            outcomes.append(_outcome(task, _config(bench)))
    if outcomes[0] != outcomes[1]:
        raise Fault(f"it uses a global random generator, or the clock. {_SEED_IT}")
    with runs.global_seed(2):
        task.load()
        if _outcome(task, _config(bench)) != outcomes[1]:
            raise Fault(
                "a second `load` and `score` give other results. One task scores many models, so "
                "`load` must add nothing twice, and `score` must use nothing up."
            )


def has_the_same_items_for_each_model(bench: Bench) -> None:
    one, other = (
        len(_loaded(*_subject(bench)).score(_Recording(_config(bench, seed))).items)
        for seed in (1, 2)
    )
    if one != other:
        raise Fault(
            f"it gives {one} results for one model and {other} for another, so they can't be "
            "paired. Give a result for each item, also where the model fails."
        )


def asks_the_same_in_another_process(bench: Bench) -> None:
    if "scores alike each time" in bench.failed:
        raise Skip("it doesn't repeat itself in one process yet.")
    here, there, log = (bench.folder / name for name in ("here", "there", "elsewhere.log"))
    given = (*_subject(bench), _config(bench))
    _write_questions(*given, here)
    if any(spawn(_write_questions, 1, *given, there, output=log, timeout=SECONDS)):
        raise Fault(f"scoring it there failed:\n{log.read_text(errors='replace')}")
    if here.read_bytes() != there.read_bytes():
        raise Fault(f"ranks would ask different things, and get each other's answers. {_SEED_IT}")


class _Recording(Scorer):
    """Scores with a recipe's starting weights, and notes all that it is asked."""

    def __init__(self, config: Config) -> None:
        job = on_cpu(config)
        job.prepare()
        plan: Plan = job.plan
        weights = Trained(None, plan, None, is_start=True).weights()
        super().__init__(plan, Passes.alone(plan, weights))
        self.asked: list[Any] = []

    def _likelihoods(
        self, pairs: Sequence[tuple[list[int], list[int]]], window: int
    ) -> list[Likelihood]:
        self.asked.append(pairs)
        return super()._likelihoods(pairs, window)

    def token_complete(self, prompts: Sequence[list[int]], *a: Any, **k: Any) -> list[Completion]:
        self.asked.append(prompts)
        return super().token_complete(prompts, *a, **k)


def _subject(bench: Bench) -> tuple[Any, list[str]]:
    """The task's settings, and its overrides."""
    node = plain(bench.trial.subject, Type(Task), Path.cwd(), "task")
    return node, [line for line in bench.overrides if line.lstrip("+").startswith("task.")]


def _loaded(node: Any, overrides: Sequence[str]) -> Task:
    task = find_tasks({"trial": node}, overrides)["trial"]
    task.load()
    return task


def _config(bench: Bench, seed: int = 1) -> Config:
    with bench.without("task."):
        return bench.job("train.seq_len=64", f"run.seed={seed}").config


def _outcome(task: Task, config: Config) -> str:
    scorer = _Recording(config)
    return json.dumps([asdict(task.score(scorer)), scorer.asked], default=str)


def _write_questions(node: Any, overrides: Sequence[str], config: Config, file: Path) -> None:
    scorer = _Recording(config)
    _loaded(node, overrides).score(scorer)
    file.write_text(json.dumps(scorer.asked, default=str), encoding="utf-8")


CHECKS = (
    loads,
    declares_its_metrics,
    scores_alike_each_time,
    has_the_same_items_for_each_model,
    asks_the_same_in_another_process,
)
