"""What the conformance kit found, and how a check says it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

Outcome: TypeAlias = Literal["passed", "failed", "warning", "skipped"]


@dataclass(frozen=True)
class Result:
    """The outcome of one check."""

    check: str
    outcome: Outcome
    message: str = ""
    """The cause of a failure or a warning, or the reason for skipping."""

    def __str__(self) -> str:
        return f"{self.outcome:<8}{self.check}" + (f": {self.message}" if self.message else "")


@dataclass(frozen=True)
class Report:
    """The checks of one plugin."""

    plugin: str
    results: Sequence[Result]

    @property
    def failures(self) -> list[Result]:
        """The results that failed. Warnings are not among them."""
        return [result for result in self.results if result.outcome == "failed"]

    def require(self) -> None:
        """For a test: print the report, and raise `AssertionError` if a check failed."""
        print(self)
        if self.failures:
            raise AssertionError(str(Report(self.plugin, self.failures)))

    def __str__(self) -> str:
        lines = (str(result).replace("\n", "\n" + " " * 10) for result in self.results)
        return "\n  ".join([self.plugin, *lines])


class Verdict(Exception):
    outcome: ClassVar[Outcome]


class Fault(Verdict):
    """The plugin breaks its contract."""

    outcome = "failed"


class Doubt(Verdict):
    """It works, but may not do what its users expect."""

    outcome = "warning"


class Skip(Verdict):
    """The check doesn't apply."""

    outcome = "skipped"
