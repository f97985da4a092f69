"""The `export` stage."""

from collections.abc import Iterator

from treadle.console import log
from treadle.contracts.component import Finding
from treadle.contracts.stage import Stage
from treadle.plan.plan import Plan
from treadle.store import lease
from treadle.store.folder import RunFolder


class Export(Stage):
    """Writes the last checkpoint into the run's `export` folder, as `treadle export` would."""

    after = ("eval",)

    def check(self, plan: Plan) -> Iterator[Finding]:
        if not plan.model.exports:
            message = f"the model ({type(plan.model).__name__}) does not implement export()."
            others = ",".join(stage for stage in plan.run.stages if stage != "export")
            yield Finding("error", "run.stages", message, f"run.stages={others}" if others else "")

    def run(self, folder: RunFolder) -> None:
        from treadle_tools.inference.exporting import export
        from treadle_tools.inference.trained import Trained

        trained, path = Trained.open(folder, "last"), folder.path / "export"
        lease.check_inherited(folder.path)
        export(trained, path)
        log.info(f"Exported step {trained.step:,} to {path}")
        config = folder.config()
        plan = trained.plan.replace(config=config, callbacks=config.build("callbacks"))
        for callback in plan.callbacks.values():
            callback.on_export(folder, plan, path)
