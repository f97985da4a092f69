"""Parts of a run with settings of their own, and datasets whose mix can change between them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, TypeAlias

from pydantic import BeforeValidator

from treadle.contracts.dataset import Dataset, Prepared


def _moment(value: Any) -> int | str:
    text = str(value).strip()
    if re.fullmatch(r"\d*\.?\d+%", text) and float(text[:-1]) <= 100:
        return text
    if re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d\d?)?", text) and float(text).is_integer():
        return int(float(text))
    raise ValueError("it should be a number of tokens such as 2e9, or a share such as 80%")


Moment: TypeAlias = Annotated[int | str, BeforeValidator(_moment)]


@dataclass(frozen=True, kw_only=True)
class Phase:
    start: Moment = 0
    """The tokens trained on before it, or a share of the run such as 80%."""
    end: Moment | None = None
    """By default it lasts until the next phase starts, or else to the end of the run."""


class Dealer(Protocol):
    """Deals the indices of samples out to a mixture's sources."""

    def locate(self, index: int) -> tuple[str, int]:
        """The source of `index`, and how many indices it had before."""

    def counts(self, count: int) -> Mapping[str, int]:
        """How many of the first `count` indices each source that is trained on has."""


class Mixture(Dataset, ABC):
    """A dataset made of others. Each goes on where it was in a new phase, and in a branch."""

    sources: Mapping[str, Dataset]
    phases: Mapping[str, Phase]

    @abstractmethod
    def dealer(self, phase: str | None) -> Dealer:
        """For one of `phases`. For None, it deals as the training split from `open` does."""

    @abstractmethod
    def part(self, name: str, prepared: Prepared, seed: int) -> tuple[Prepared, int]:
        """What `open`, given these, opens the source `name` with."""
