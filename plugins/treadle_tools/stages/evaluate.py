"""The `eval` stage."""

from treadle.console import log
from treadle.contracts.stage import Stage
from treadle.files import write_json
from treadle.store import lease
from treadle.store.folder import RunFolder

FORMAT = 1


class Evaluate(Stage):
    """Scores the last checkpoint on all of the validation and test splits, into `eval.json`."""

    needs_gpu = True

    def run(self, folder: RunFolder) -> None:
        from treadle_tools.inference.scoring import describe, score
        from treadle_tools.inference.trained import Trained

        trained = Trained.open(folder, "last")
        results = score(trained, ["validation", "test"])
        for split, figures in results.items():
            log.info(describe(f"step {trained.step:,}, {split}", figures))
        if not results:
            log.warning("data: the validation and test splits are empty, so nothing was evaluated.")
        lease.check_inherited(folder.path)
        record = {"format": FORMAT, "step": trained.step, "splits": results}
        write_json(folder.path / "eval.json", record)
