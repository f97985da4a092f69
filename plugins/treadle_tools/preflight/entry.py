"""Preflight as the core calls it."""

from treadle.plan.plan import Plan
from treadle_tools.preflight import summary
from treadle_tools.preflight.checks import run as findings
from treadle_tools.preflight.fit import out_of_memory

__all__ = ["describe", "findings", "out_of_memory"]


def describe(plan: Plan) -> str:
    return "\n".join(summary.lines(summary.summarize(plan)))
