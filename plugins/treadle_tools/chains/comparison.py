"""The work of an `Evaluate` step: models side by side, on held-out data and on tasks."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.console import log
from treadle.contracts.task import Task
from treadle.errors import Refused
from treadle.files import write_json, write_text
from treadle.redaction import without_secrets
from treadle.store.folder import RunFolder
from treadle_tools.api.arguments import open_model
from treadle_tools.benchmarking.choosing import find_tasks
from treadle_tools.benchmarking.comparison import compare as compare_on_tasks
from treadle_tools.chains.steps import Evaluate
from treadle_tools.inference.scoring import score
from treadle_tools.inference.terminal import inert
from treadle_tools.inference.trained import Trained

FORMAT = 1
TABLE = "results.txt"


def read_tasks(step: Evaluate) -> dict[str, Task]:
    """This needs no model."""
    settings = [line for line in step.overrides if line not in model_overrides(step)]
    tasks = find_tasks(list(step.tasks), settings)
    for task in tasks.values():
        task.load()
    return tasks


def model_overrides(step: Evaluate) -> list[str]:
    return [line for line in step.overrides if line.startswith("train.")]


def compare(
    step: Evaluate,
    models: Mapping[str, tuple[str, str]],
    held_out: Mapping[str, RunFolder],
    out: Path,
) -> None:
    """`models` has each model and its checkpoint, by the step's name for it. `out` is new."""
    labels = _labels(list(models))
    tasks, overrides = read_tasks(step), model_overrides(step)
    opened = {labels[name]: open_model(*model, overrides) for name, model in models.items()}
    by_data: dict[str, dict[str, float]] = {}
    for label, trained in opened.items():
        for name, run in held_out.items():
            log.info(f"Scoring {label} on the test split of {name}.")
            for source, value in _bits_per_byte(trained, run).items():
                by_data.setdefault(f"{name}/{source}".rstrip("/"), {})[label] = value
    if held_out and not by_data:
        raise Refused("held_out: the test splits are empty. Give them a share in `data.split`.")
    out.mkdir()
    record: dict[str, Any] = {"format": FORMAT, "held_out": by_data}
    tables = [_table(by_data, list(opened))] if by_data else []
    if tasks:
        scores = compare_on_tasks(opened, tasks, step.chat_template, out / "items.jsonl")
        record["models"] = scores.to_dict()["models"]
        tables.append(str(scores))
    write_json(out / "results.json", record)
    write_text(out / TABLE, "\n\n".join(tables) + "\n")


def _labels(names: Sequence[str]) -> dict[str, str]:
    """Paths and names on the hub go by their last part, unless two would then be alike."""
    short = [without_secrets(name).rstrip("/").rpartition("/")[2] for name in names]
    chosen = short if len(set(short)) == len(names) else map(without_secrets, names)
    return dict(zip(names, chosen, strict=True))


def _bits_per_byte(trained: Trained, run: RunFolder) -> dict[str, float]:
    """On all of a run's test split, by source. A split holds the same text for any tokenizer."""
    theirs, plan = run.config(), trained.plan
    limit = plan.network.structure.max_positions or theirs.train.seq_len
    train = dataclasses.replace(plan.train, seq_len=min(theirs.train.seq_len, limit))
    config = dataclasses.replace(
        plan.config,
        tree=plan.config.tree | {"run": plan.config.tree["run"] | {"cache": str(theirs.cache)}},
    )
    data, objective = theirs.build("data"), theirs.build("objective")
    plan = plan.replace(config=config, data=data, objective=objective, train=train, prepared=None)
    figures = score(dataclasses.replace(trained, plan=plan), ["test"]).get("test")
    by_source = (figures["sources"] or {"": figures}) if figures else {}
    found = {source: each["bits_per_byte"] for source, each in by_source.items()}
    return {source: value for source, value in found.items() if value is not None}


def _table(by_data: Mapping[str, Mapping[str, float]], labels: Sequence[str]) -> str:
    rows = [["Bits per byte, held out", *labels]]
    for name, values in by_data.items():
        first, *others = (values[label] for label in labels)
        rows.append([name, f"{first:.4f}", *(f"{v:.4f} ({v / first - 1:+.1%})" for v in others)])
    rows = [[inert(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
