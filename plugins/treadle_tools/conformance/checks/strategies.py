"""Checks of a strategy, on two processes unless its trial or its preflight says otherwise."""

from treadle.errors import Refused
from treadle.store.folder import RunFolder
from treadle_tools.conformance.bench import Bench, partners
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.report import Fault, Skip

_ALONE = ("strategy=single", "launcher.devices=1", "train.micro_batch=6")
_GENERATE = (
    "+callbacks.samples=treadle:samples",
    "callbacks.samples.temperature=0",
    "callbacks.samples.max_tokens=2",
    "callbacks.samples.prompts=abc",
)


def passes_preflight(bench: Bench) -> None:
    given = [*_GENERATE, *bench.overrides]
    bench.overrides = ["launcher.devices=2", "train.micro_batch=2", *given]
    try:
        bench.job().check()
    except Refused:
        bench.overrides = ["train.micro_batch=4", *given]
    runs.passes_preflight(bench)


def matches_single(bench: Bench) -> None:
    cause = "Gradients must be summed over all ranks and micro-batches, and totals count once."
    runs.require_match(bench, _single(bench), bench.straight(), cause)


def generates_as_single_does(bench: Bench) -> None:
    if bench.plan.precision != "fp32" or "matches single" in bench.failed:
        raise Skip("its weights aren't those of `single` to fp32's rounding.")
    if bench.straight().texts() != _single(bench).texts():
        raise Fault(
            "`Engine.logits` must give the whole vocabulary's, after each row's last token."
        )


def resumes_from_single(bench: Bench) -> None:
    cause = "Each `Shard` must say where in the whole tensor it lies."
    bench.straight()
    runs.require_match(bench, _single(bench), bench.resume("onto", _single(bench)), cause)


def resumes_on_single(bench: Bench) -> None:
    cause = "The `Shard`s that ranks own must cover each tensor once."
    straight = bench.straight()
    with bench.without("strategy."):
        resumed = bench.resume("from", straight, *_ALONE, recipe=partners(True))
    runs.require_match(bench, straight, resumed, cause)


def _single(bench: Bench) -> RunFolder:
    with bench.without("strategy."):
        return bench.train("single", *_ALONE, recipe=partners(True))


CHECKS = (
    passes_preflight,
    runs.trains,
    matches_single,
    generates_as_single_does,
    runs.resumes_exactly,
    resumes_from_single,
    resumes_on_single,
)
