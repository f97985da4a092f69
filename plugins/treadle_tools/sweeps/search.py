"""Chooses the next point. Both ways are functions of the seed and the trials so far."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Container, Sequence
from typing import Any

from treadle.errors import import_extra
from treadle_tools.sweeps.options import Options
from treadle_tools.sweeps.results import TrialResult
from treadle_tools.sweeps.space import Axis, Choice, Interval, Point, Space

_DRAWS = 10_000


def random_point(space: Space, seed: int, index: int, tried: Container[Point]) -> Point | None:
    """A point that hasn't been tried, or None if there seems to be none."""
    chance, axes = random.Random(f"{seed} {index}"), space.dimensions
    for _ in range(_DRAWS):
        point = space.point({name: axes[name].at(chance.random()) for name in sorted(axes)})
        if point not in tried:
            return point
    return None


def import_optuna() -> Any:
    return import_extra("optuna", "optuna", "--method tpe")


def tpe_point(
    space: Space, options: Options, total: int, past: Sequence[TrialResult]
) -> Point | None:
    """Optuna's suggestion. Its study is rebuilt each time: the run folders are the only record."""
    optuna = import_optuna()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = random.Random(f"{options.seed} {len(past)}").getrandbits(32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Optuna 4 calls these options experimental.
        sampler = optuna.samplers.TPESampler(
            seed=seed,
            n_startup_trials=min(10, max(4, total // 4)),
            multivariate=True,
            constant_liar=True,
        )
    study = optuna.create_study(sampler=sampler)
    axes = space.dimensions
    shapes = {name: _distribution(optuna, axis) for name, axis in axes.items()}
    states = optuna.trial.TrialState
    for result in past:
        outcome: dict[str, Any] = {"state": states.COMPLETE, "value": math.inf}
        if result.state in ("waiting", "running", "stopped"):
            outcome = {"state": states.RUNNING}
        elif result.state == "done" and result.value is not None:
            outcome["value"] = options.badness(result.value)
        elif result.state == "pruned" and result.value is not None:
            reached = {round(10 * result.step / result.steps): options.badness(result.value)}
            outcome = {"state": states.PRUNED, "intermediate_values": reached}
        coordinates = space.coordinates(result.settings)
        values = {name: _encode(axes[name], text) for name, text in coordinates.items()}
        study.add_trial(optuna.trial.create_trial(params=values, distributions=shapes, **outcome))
    tried = [result.settings for result in past]
    for _ in range(10):
        values = study.ask(shapes).params
        point = space.point({name: _decode(axis, values[name]) for name, axis in axes.items()})
        if point not in tried:
            return point
    return random_point(space, options.seed, len(past), tried)


def _distribution(optuna: Any, axis: Axis) -> Any:
    kinds = optuna.distributions
    if isinstance(axis, Interval):
        kind = kinds.IntDistribution if axis.whole else kinds.FloatDistribution
        return kind(axis.low, axis.high, log=axis.log)
    if axis.ordered:
        return kinds.IntDistribution(0, len(axis.values) - 1)
    return kinds.CategoricalDistribution(range(len(axis.values)))


def _encode(axis: Axis, text: str) -> float:
    if isinstance(axis, Choice):
        return axis.values.index(text)
    return int(float(text)) if axis.whole else float(text)


def _decode(axis: Axis, value: Any) -> str:
    return axis.values[value] if isinstance(axis, Choice) else axis.spell(value)
