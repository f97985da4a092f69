"""Checks of a recipe."""

from treadle.config.recipe import ChainOfRuns, Recipe
from treadle.config.resolved import Config
from treadle_tools.conformance.bench import Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.report import Fault, Skip


def resolves(bench: Bench) -> None:
    _skip_chain(bench)
    if not isinstance(bench.trial.subject, Recipe):
        raise Fault("its entry point is not a treadle.Recipe.")
    Config.resolve(bench.recipe, bench.overrides)


def is_recorded_whole(bench: Bench) -> None:
    _skip_chain(bench)
    config, folder = Config.resolve(bench.recipe, bench.overrides), bench.folder / "recorded"
    folder.mkdir()
    (folder / "config.yaml").write_text(config.to_yaml(), encoding="utf-8")
    if Config.read(folder).identity != config.identity:
        raise Fault("read back from config.yaml, it describes another run.")


def trains(bench: Bench) -> None:
    if not bench.given:
        raise Skip("no Trial says that it is small enough, or where its data is.")
    runs.trains(bench)


def _skip_chain(bench: Bench) -> None:
    if isinstance(bench.trial.subject, ChainOfRuns):
        raise Skip("it is a chain. `treadle check` tries one, with its inputs.")


CHECKS = (resolves, is_recorded_whole, trains)
