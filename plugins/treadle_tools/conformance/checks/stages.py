"""Checks of a stage. It runs in a process of its own, on a tiny finished run."""

from pathlib import Path

from treadle.config import registry
from treadle.contracts.stage import Stage
from treadle.errors import Refused, did_you_mean
from treadle.plan.stages import CORE_STAGES
from treadle.store.checkpoints.catalog import Damaged
from treadle.store.folder import RunFolder
from treadle_tools.conformance.bench import SECONDS, Bench
from treadle_tools.conformance.ranks import spawn
from treadle_tools.conformance.report import Doubt, Fault, Skip


def passes_preflight(bench: Bench) -> None:
    if not (isinstance(bench.target, type) and issubclass(bench.target, Stage)):
        raise Fault("its entry point is not a subclass of treadle.Stage.")
    for finding in bench.target().check(bench.plan):
        if finding.level == "error":
            raise Refused(str(finding))


def has_a_place_in_the_order(bench: Bench) -> None:
    plugin, after = registry.plugin_of(bench.target, "stage"), bench.target.after
    if isinstance(after, str):
        raise Fault(f'`after` must be a tuple of names: write ("{after}",).')
    if plugin and (plugin.name in CORE_STAGES or registry.shortest_name(plugin) != plugin.name):
        raise Fault(f"'{plugin.name}' already means another stage. Choose another name.")
    known = [*CORE_STAGES, *(stage.name for stage in registry.plugins("stage"))]
    for name in after:
        if name not in known:
            raise Doubt(f"`after` names '{name}', which is no stage. {did_you_mean(name, known)}")


def runs_after_training(bench: Bench) -> None:
    folder = bench.straight()
    checkpoints, metrics = folder.checkpoints.list(), folder.metrics()
    _run_elsewhere(bench, "it failed")
    if folder.metrics() != metrics:
        raise Fault("it changed metrics.jsonl, which is the record of training.")
    for checkpoint in checkpoints:
        try:
            checkpoint.verify()
        except Damaged as error:
            raise Fault(f"it must leave the checkpoints alone. {error}") from None


def can_be_retried(bench: Bench) -> None:
    if "runs after training" in bench.failed:
        raise Skip("it doesn't run once yet.")
    _run_elsewhere(bench, "it failed on what it had left before, as it would after an interruption")


def _run_elsewhere(bench: Bench, failure: str) -> None:
    log = bench.folder / "stage.log"
    log.unlink(missing_ok=True)
    if any(spawn(_run, 1, bench.target, bench.straight().path, output=log, timeout=SECONDS)):
        raise Fault(f"{failure}:\n{log.read_text(errors='replace')}")


def _run(stage: type[Stage], path: Path) -> None:
    stage().run(RunFolder(path))


CHECKS = (passes_preflight, has_a_place_in_the_order, runs_after_training, can_be_retried)
