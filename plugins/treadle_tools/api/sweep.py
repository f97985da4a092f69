"""`treadle.sweep`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle.config.overrides import Overrides, as_lines, spelled
from treadle.config.resolved import RecipeLike, load_recipe
from treadle.console import log
from treadle_tools.api.arguments import recipe_name
from treadle_tools.api.train import begin_call
from treadle_tools.commands.sweep import recipe_arguments
from treadle_tools.sweeps.options import Options
from treadle_tools.sweeps.results import TrialResult
from treadle_tools.sweeps.space import is_function
from treadle_tools.sweeps.sweep import Sweep

_PLAIN_WORD = re.compile(r"(?!(null|none|true|false|inf|nan)$)[a-z]\w*", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """A sweep's ranking."""

    path: Path
    """The sweep's folder, which holds `results.csv` and `report.html`."""
    metric: str
    trials: list[TrialResult]
    """Best first, then those that didn't finish."""
    command: str | None
    """The `treadle train` command of the best trial, if the recipe was a file or a name."""
    stopped_by: int
    """The signal that stopped the sweep, or 0. The same call resumes it."""

    @property
    def best(self) -> TrialResult | None:
        """None until a trial has finished."""
        return self.trials[0] if self.trials and self.trials[0].state == "done" else None

    @property
    def failures(self) -> list[TrialResult]:
        return [trial for trial in self.trials if trial.state in ("diverged", "failed")]

    def to_dict(self) -> dict[str, Any]:
        return {
            "sweep": str(self.path),
            "metric": self.metric,
            "best": self.best and self.best.to_dict() | {"command": self.command},
            "trials": [trial.to_dict() for trial in self.trials],
        }


def sweep(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    pair: Sequence[str] | Sequence[Sequence[str]] | None = None,
    method: Literal["grid", "random", "tpe"] | None = None,
    trials: int | None = None,
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
    prune: bool | None = None,
    parallel: int | None = None,
    seed: int | None = None,
    allow_large: bool = False,
    locked: bool = False,
    dry_run: bool = False,
) -> SweepResult:
    """Train each combination of some settings, or a search among them, and rank the runs.

    In a dict of `overrides`, a list holds the values to try. `pair` is a list of keys whose values
    go together, or several such lists. An option that is left out is the one in the recipe's
    `sweep`, or else the command's default. A trial that fails raises nothing.
    """
    begin_call()
    in_recipe = recipe_arguments(recipe_name(recipe), load_recipe(recipe)[0].sweep)
    given: dict[str, Any] = {
        "method": method,
        "trials": trials,
        "metric": metric,
        "mode": mode,
        "prune": prune,
        "parallel": parallel,
        "seed": seed,
        "allow_large": allow_large or None,
        "locked": locked or None,
    }
    chosen = {key: in_recipe[key] if value is None else value for key, value in given.items()}
    if chosen["method"] == "grid" and trials is None:
        chosen["trials"] = None  # The recipe's count is for the recipe's method.
    chosen["metric_is_given"] = chosen["metric"] is not None
    chosen["pair"] = _groups(pair or in_recipe["pair"] or ())
    options = Options(**{key: value for key, value in chosen.items() if value is not None})
    lines = [*(in_recipe["overrides"] or ()), *_sweep_lines(overrides)]

    planned = Sweep(recipe, lines, options)
    if dry_run:
        log.info(
            f"The sweep has {planned.total} distinct trials. Those that aren't finished would run "
            f"{planned.capacity.most} at a time."
        )
    stopped_by = 0 if dry_run else planned.run()
    found = planned.results()
    return SweepResult(
        path=planned.folder,
        metric=planned.options.metric,
        trials=found,
        command=planned.best_command(found),
        stopped_by=stopped_by,
    )


def _groups(pair: Sequence[str] | Sequence[Sequence[str]]) -> list[list[str]]:
    """From `["a", "b"]`, `[["a", "b"], ["c", "d"]]`, or as on the command line, `["a,b"]`."""
    given = [pair] if isinstance(pair, str) else pair
    texts = [group if isinstance(group, str) else ",".join(group) for group in given]
    if texts and not any("," in text for text in texts):
        texts = [",".join(texts)]
    return [[key.strip().lstrip("+") for key in text.split(",")] for text in texts]


def _sweep_lines(overrides: Overrides) -> list[str]:
    """As they would be typed: `{"a": [1, 2]}` is `a=1,2`, and `interval(0,1)` isn't quoted."""
    if not isinstance(overrides, Mapping):
        return as_lines(overrides)
    lines = []
    for key, value in overrides.items():
        if hasattr(value, "tolist"):  # Such as the result of `numpy.logspace`.
            value = value.tolist()
        is_several = isinstance(value, list | tuple | range) and len(value) > 0
        values = value if is_several else [value]
        lines.append(f"{key}={','.join(_typed(each, key) for each in values)}")
    return lines


def _typed(value: Any, key: str) -> str:
    """Quoted only where that is needed, because a trial's label shows it."""
    if isinstance(value, str) and (is_function(value) or _PLAIN_WORD.fullmatch(value)):
        return value
    return spelled(value, key)
