"""The stages that follow training, and their order."""

from collections.abc import Sequence

from treadle.config import registry
from treadle.config.build import build
from treadle.config.schema import Type
from treadle.config.tree import PLUGIN
from treadle.contracts.stage import Stage
from treadle.errors import Refused, did_you_mean

CORE_STAGES = ("prepare", "train")


def later_stages(names: Sequence[str]) -> dict[str, Stage]:
    """Those of `names` that are plugins, built, in the order in which they run."""
    waiting = {name: build_stage(name) for name in names if name not in CORE_STAGES}
    ordered: dict[str, Stage] = {}
    while waiting:
        bare_names = {name.rpartition(":")[2] for name in waiting}
        ready = [name for name, stage in waiting.items() if bare_names.isdisjoint(stage.after)]
        if not ready:
            raise Refused(
                f"run.stages: {' and '.join(waiting)} each wait for another of them, by their "
                "`after`. Leave one out."
            )
        ordered[ready[0]] = waiting.pop(ready[0])
    return ordered


def build_stage(name: str) -> Stage:
    installed = [plugin.name for plugin in registry.plugins("stage")]
    if ":" not in name and name not in installed:
        hint = " ".join(registry.strays(name)) or did_you_mean(name, [*CORE_STAGES, *installed])
        raise Refused(f"run.stages: no stage named '{name}' is installed. {hint}")
    stage: Stage = build({PLUGIN: name}, Type(Stage), "run.stages")[0]
    return stage
