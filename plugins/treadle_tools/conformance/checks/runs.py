"""Checks that several kinds share: settings, and real runs compared with each other."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from treadle.store.folder import RunFolder
from treadle_tools.conformance.bench import MIDDLE, SECONDS, Bench
from treadle_tools.conformance.comparison import BF16_ROUNDING, ROUNDING, differences, summary
from treadle_tools.conformance.ranks import spawn
from treadle_tools.conformance.report import Fault, Skip

FSDP2 = ("strategy=fsdp2", "launcher.devices=2", "train.micro_batch=2")
TP = ("strategy=tp", "launcher.devices=2")


def passes_preflight(bench: Bench) -> None:
    bench.plan  # noqa: B018


def trains(bench: Bench) -> None:
    if (state := bench.straight().state()) != "done":
        raise Fault(f"the run's state is '{state}'.")


def resumes_exactly(bench: Bench) -> None:
    straight = bench.straight()
    if not (found := differences(straight, bench.resume("resumed", straight))):
        return
    if unrepeatable := differences(straight, bench.train("again")):
        raise Fault(
            "two runs of one recipe differ, so it uses the clock or randomness that the seed "
            f"doesn't decide: {summary(unrepeatable)}."
        )
    raise Fault(
        f"after a resume from step {MIDDLE}, {summary(found)}. It has state that the checkpoint "
        "doesn't hold, or that isn't restored."
    )


def require_match(bench: Bench, expected: RunFolder, got: RunFolder, cause: str) -> None:
    """Runs on two layouts must agree to rounding."""
    tolerance = ROUNDING if bench.plan.precision == "fp32" else BF16_ROUNDING
    if found := differences(expected, got, tolerance):
        raise Fault(f"{summary(found)}. {cause}")


def require_layout(
    bench: Bench, name: str, layout: Sequence[str], cause: str, both: Sequence[str] = ()
) -> None:
    """One process's checkpoint, resumed on a layout, must end as that process did."""
    straight = bench.train("changed", *both) if both else bench.straight()
    if "resumes exactly" in bench.failed:
        raise Skip("it doesn't resume on one layout yet.")
    require_match(bench, straight, bench.resume(name, straight, *both, *layout), cause)


def in_another_process(bench: Bench, work: Callable[[Path, Path], None], doing: str) -> str:
    """Call `work` there with the straight run's folder and a file, and return what it writes."""
    file, log = bench.folder / "elsewhere.txt", bench.folder / "elsewhere.log"
    if any(spawn(work, 1, bench.straight().path, file, output=log, timeout=SECONDS)):
        raise Fault(f"{doing} it there failed:\n{log.read_text(errors='replace')}")
    return file.read_text(encoding="utf-8")


@contextlib.contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Seed the global generators, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
