"""The options of `treadle sweep`, other than its overrides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from treadle.errors import Refused, did_you_mean

Method: TypeAlias = Literal["grid", "random", "tpe"]
Mode: TypeAlias = Literal["min", "max"]

MOST_TRIALS = 1000
"""A larger sweep needs `allow_large`."""
DEFAULT_TRIALS = 20


@dataclass(frozen=True, kw_only=True)
class Options:
    method: Method = "grid"
    trials: int | None = None
    metric: str = "val/loss"
    metric_is_given: bool = False
    """If not, the sweep may choose one that compares its trials better."""
    mode: Mode = "min"
    prune: bool | None = None
    parallel: int | None = None
    seed: int = 0
    allow_large: bool = False
    locked: bool = False
    pair: Sequence[Sequence[str]] = ()
    """Groups of keys whose values go together: the first of each, the second of each, ..."""

    def __post_init__(self) -> None:
        for name, allowed in (("method", get_args(Method)), ("mode", get_args(Mode))):
            if (word := getattr(self, name)) not in allowed:
                raise Refused(f"--{name}: there is no {word!r}. {did_you_mean(str(word), allowed)}")
        for name, count in (("trials", self.trials), ("parallel", self.parallel)):
            if count is not None and count < 1:
                raise Refused(f"--{name}: {count} is less than 1.")

    @property
    def prunes(self) -> bool:
        return self.method == "tpe" if self.prune is None else self.prune

    def badness(self, value: float) -> float:
        return value if self.mode == "min" else -value
