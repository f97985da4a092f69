"""Several models on several tasks: the results, and their table."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.console import log
from treadle.contracts.task import Task, TaskResult
from treadle.errors import Refused
from treadle.files import write_text
from treadle_tools.benchmarking.estimates import Estimate, TaskScores
from treadle_tools.inference.terminal import inert

if TYPE_CHECKING:
    from treadle_tools.inference.trained import Trained

_ITEM_START = '{"model": '


@dataclass(frozen=True, kw_only=True)
class ModelScores:
    step: int
    tasks: dict[str, TaskScores]


@dataclass(frozen=True)
class Comparison:
    """Scores on tasks, by model. `print` it for the table of `treadle eval --task`."""

    models: dict[str, ModelScores]
    """Differences are from the first."""

    @property
    def tasks(self) -> dict[str, TaskScores]:
        """The first model's, or the only one's."""
        return next(iter(self.models.values())).tasks

    def to_dict(self) -> dict[str, Any]:
        brief = {}
        for name, scores in self.tasks.items():
            values = {metric: estimate.value for metric, estimate in scores.metrics.items()}
            main = next(iter(scores.metrics.values()))
            brief[name] = {**values, "stderr": main.stderr, "n": scores.n}
        return {"tasks": brief, **asdict(self)}

    def __str__(self) -> str:
        lines = [["task", "n", "metric", "model", "value", "difference"]]
        for name, first in self.tasks.items():
            heading = [name, f"{first.n:,}"]
            for metric in first.metrics:
                heading.append(metric)
                for label, model in self.models.items():
                    lines.append([*heading, label, *_cells(model.tasks[name].metrics[metric])])
                    heading = ["", "", ""]
                heading.pop()
        if len(self.models) == 1:
            lines = [[*line[:3], line[4]] for line in lines]
        lines = [[inert(cell) for cell in line] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cells(estimate: Estimate) -> tuple[str, str]:
    def shown(value: float | None, error: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        digits = ",.4f" if abs(estimate.value or 0) < 10 else ",.2f"
        return f"{value:{sign}{digits}}" + ("" if error is None else f" ± {error:{digits}}")

    value = shown(estimate.value, estimate.stderr) or "not finite"
    return value, shown(estimate.difference, estimate.difference_stderr, "+")


def compare(
    models: Mapping[str, Trained],
    tasks: Mapping[str, Task],
    chat_template: bool,
    items_file: Path | None,
) -> Comparison:
    """`tasks` have been loaded. One model is in memory at a time."""
    from treadle_tools.benchmarking.scorer import refuse_unfit

    for label, trained in models.items():
        try:
            refuse_unfit(trained.plan, chat_template)
        except Refused as error:
            raise Refused(f"{label}: {error}") from None
    scores: dict[str, ModelScores] = {}
    results: dict[str, dict[str, TaskResult]] = {}
    for label, trained in models.items():
        baselines = next(iter(results.values()), {})
        scores[label], results[label] = _score(label, trained, tasks, chat_template, baselines)
        if items_file is not None:  # After each model, so that a later failure loses less.
            items_file.parent.mkdir(parents=True, exist_ok=True)
            write_text(items_file, _item_lines(results))
    return Comparison(scores)


def _score(
    label: str,
    trained: Trained,
    tasks: Mapping[str, Task],
    chat_template: bool,
    baselines: Mapping[str, TaskResult],
) -> tuple[ModelScores, dict[str, TaskResult]]:
    from treadle_tools.benchmarking.passes import Passes
    from treadle_tools.benchmarking.running import run
    from treadle_tools.benchmarking.scorer import Scorer

    plan = trained.plan
    scorer = Scorer(plan, Passes.alone(plan, trained.weights()), chat_template)
    advice = "--items FILE shows which."
    if plan.network.structure.max_positions is None:
        advice += " If the model was trained on longer texts, raise train.seq_len."
    scores, results = {}, {}
    for name, task in tasks.items():
        log.info(inert(f"Scoring {label} on {name}."))
        scores[name], results[name] = run(task, scorer, baselines.get(name))
        if cut := scores[name].cut:
            message = (
                f"{cut:,} prompts or answers were cut to fit the {scorer.context:,} tokens that"
            )
            log.warning(inert(f"{name}: {message} {label} sees. {advice}"))
    return ModelScores(step=trained.step, tasks=scores), results


def refuse_overwriting(path: Path) -> None:
    """Only earlier results may be replaced, and never a task's own file."""
    if not path.exists():
        return
    if path.is_file():
        with path.open(errors="replace") as file:
            first = file.readline(4096)
        if not first or (first.startswith(_ITEM_START) and ', "item": 0, ' in first):
            return
    raise Refused(f"--items: {path} exists, and holds no earlier results. Name another file.")


def _item_lines(results: Mapping[str, Mapping[str, TaskResult]]) -> Iterator[str]:
    for label, by_task in results.items():
        for name, result in by_task.items():
            for number, item in enumerate(result.items):
                row = {"model": label, "task": name, "item": number, **item.details}
                row |= {"values": dict(item.values), "weights": dict(item.weights)}
                yield json.dumps(row, default=str) + "\n"
