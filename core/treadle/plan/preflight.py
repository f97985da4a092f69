"""What the core asks of preflight, which is a tool and is found by its entry point."""

from collections.abc import Sequence
from typing import Protocol

from treadle.config import registry
from treadle.contracts.component import Finding
from treadle.errors import Failed
from treadle.plan.plan import Plan


class Preflight(Protocol):
    def findings(self, plan: Plan, slots: Sequence[str] | None = None) -> list[Finding]:
        """Every mistake in the plan, or only those of the components in `slots`."""

    def describe(self, plan: Plan) -> str:
        """The plan as `treadle check` prints it."""

    def out_of_memory(self, plan: Plan, error: Exception) -> Failed:
        """What to tell the user when a device ran out of memory after all."""


def preflight() -> Preflight:
    found: Preflight = registry.load_default("preflight")
    return found
