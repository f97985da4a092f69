"""Checks of a recipe."""

from treadle.config.recipe import Recipe
from treadle.config.resolved import Config
from treadle_tools.conformance.bench import Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.report import Fault, Skip


def resolves(bench: Bench) -> None:
    if not isinstance(bench.trial.subject, Recipe):
        raise Fault("its entry point is not a treadle.Recipe.")
    Config.resolve(bench.recipe, bench.overrides)


def is_recorded_whole(bench: Bench) -> None:
    config, folder = Config.resolve(bench.recipe, bench.overrides), bench.folder / "recorded"
    folder.mkdir()
    (folder / "config.yaml").write_text(config.to_yaml(), encoding="utf-8")
    if Config.read(folder).identity != config.identity:
        raise Fault("read back from config.yaml, it describes another run.")


def trains(bench: Bench) -> None:
    if not bench.given:
        raise Skip("no Trial says that it is small enough, or where its data is.")
    runs.trains(bench)


CHECKS = (resolves, is_recorded_whole, trains)
