"""Checks of a callback. What differs between two identical runs, such as a time, is left out."""

import json
from typing import Any

from treadle.contracts.callback import Callback
from treadle.store.folder import RunFolder
from treadle_tools.conformance import probe
from treadle_tools.conformance.bench import MIDDLE, Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.comparison import ROUNDING, differences, summary
from treadle_tools.conformance.report import Doubt, Fault, Skip


def declares_its_metrics(bench: Bench) -> None:
    for name in sorted({name for row in bench.straight().metrics() for name in row} - {"step"}):
        if not name.startswith("perf/") and bench.plan.unknown_metric(name):
            raise Fault(f"it logs '{name}', which `metric_names` doesn't list.")


def resumes_exactly(bench: Bench) -> None:
    straight = bench.straight()
    resumed = bench.resume("resumed", straight)
    advice = "Return its state from `state_dict`, and don't let `on_start` undo `load_state_dict`."
    if found := _repeatable_differences(bench, resumed, 0.0):
        raise Fault(f"it forgets its state: after a resume from step {MIDDLE}, {found}. {advice}")
    start, end = _notes(straight)["start"], _notes(straight)["end"]
    for name, value in end.items():
        got = _notes(resumed)["end"].get(name)
        if value not in (start.get(name), got) and value == _notes(_again(bench))["end"].get(name):
            raise Fault(
                f"it forgets its state: after a resume from step {MIDDLE}, `self.{name}` ends as "
                f"{got!s:.60}, not {value:.60}. {advice}"
            )
    if type(bench.fresh()).state_dict is Callback.state_dict:
        for name, value in end.items():
            if start.get(name) != value and value == _notes(_again(bench))["end"].get(name):
                raise Doubt(
                    f"`self.{name}` changes during a run and isn't saved. This short run didn't "
                    "miss it; if a longer one would, return it from `state_dict`."
                )


def matches_one_process_under_fsdp2(bench: Bench) -> None:
    if "resumes exactly" in bench.failed:
        raise Skip("it doesn't resume on one layout yet.")
    sharded = bench.resume("fsdp2", bench.straight(), *runs.FSDP2)
    if found := _repeatable_differences(bench, sharded, ROUNDING):
        raise Fault(
            f"{found}. A rank has only a piece of each weight: use `Shard.gather()` or a "
            "collective, and save state as `Shard.like(...)`."
        )


def _repeatable_differences(bench: Bench, other: RunFolder, tolerance: float) -> str:
    straight = bench.straight()
    found = differences(straight, other, tolerance)
    return summary(found, differences(straight, _again(bench))) if found else ""


def _again(bench: Bench) -> RunFolder:
    return bench.train("again")


def _notes(run: RunFolder) -> Any:
    return json.loads((run.path / probe.FILE).read_bytes())


CHECKS = (
    runs.passes_preflight,
    runs.trains,
    declares_its_metrics,
    resumes_exactly,
    matches_one_process_under_fsdp2,
)
