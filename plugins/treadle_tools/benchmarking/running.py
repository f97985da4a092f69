"""Runs a task on a model, whether that is in training or not."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.errors import Failed
from treadle_tools.benchmarking.estimates import TaskScores, estimates
from treadle_tools.benchmarking.passes import Passes
from treadle_tools.benchmarking.scorer import Scorer

if TYPE_CHECKING:
    from treadle.contracts.strategy import Engine
    from treadle.contracts.task import Task, TaskResult
    from treadle.nn import Root
    from treadle.plan.plan import Plan
    from treadle.ranks.peers import Peers


def run(
    task: Task, scorer: Scorer, baseline: TaskResult | None = None
) -> tuple[TaskScores, TaskResult]:
    """`task` has been loaded. Differences are from `baseline`, another model's result on it."""
    before = scorer.cut
    result = task.score(scorer)
    if not result.items:
        raise Failed(f"The task {type(task).__name__} gave no results.")
    metrics = estimates(task.metric_names(), result, baseline)
    return TaskScores(metrics=metrics, n=len(result.items), cut=scorer.cut - before), result


def in_training(
    task: Task, chat_template: bool, plan: Plan, engine: Engine, root: Root, peers: Peers
) -> TaskScores:
    task.load()
    return run(task, Scorer(plan, Passes(plan, engine, root, peers), chat_template))[0]
