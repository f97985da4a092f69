"""The `schedule` slot."""

from abc import ABC, abstractmethod

from treadle.contracts.component import Component


class Schedule(Component, ABC):
    @abstractmethod
    def factor(self, step: int, steps: int) -> float:
        """The share of the peak learning rate for `step`, from 1 to `steps`. A pure function."""
