"""Checks of a schedule."""

import math

from treadle_tools.conformance.bench import STEPS, Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.report import Doubt, Fault


def is_a_pure_function(bench: Bench) -> None:
    curves = []
    for seed, order in enumerate((range(1, 101), range(100, 0, -1))):
        schedule = bench.fresh()
        with runs.global_seed(seed):
            curves.append({step: schedule.factor(step, 100) for step in order})
    for step, factor in curves[0].items():
        if repr(factor) != repr(curves[1][step]):
            raise Fault(
                f"step {step} gets {factor:.6g} or {curves[1][step]:.6g}, depending on earlier "
                "calls or on chance, so a resumed run would get other rates."
            )


def stays_in_range(bench: Bench) -> None:
    schedule = bench.fresh()
    factors = {
        f"step {step} of {steps}": schedule.factor(step, steps)
        for steps in (STEPS, 100, 10_000)
        for step in range(1, steps + 1)
    }
    for place, factor in factors.items():
        if not math.isfinite(factor) or factor < 0:
            raise Fault(f"{place} gets the factor {factor}.")
    if (peak := max(factors.values())) > 1 + 1e-9 or not peak:
        raise Doubt(f"its largest factor is {peak:.6g}, so optimizer.lr is not the peak rate.")


CHECKS = (
    runs.passes_preflight,
    is_a_pure_function,
    stays_in_range,
    runs.trains,
    runs.resumes_exactly,
)
