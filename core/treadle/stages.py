"""The stages that run in a single process, from a run folder."""

import os

from treadle.console import log
from treadle.errors import Refused
from treadle.job import Job
from treadle.runs import lease
from treadle.runs.files import write_json
from treadle.runs.folder import RunFolder

EVAL_FORMAT = 1


def run_stage(stage: str, folder: RunFolder, shard: str | None = None) -> None:
    if stage == "prepare":
        _prepare(folder, shard)
        return
    if stage not in ("eval", "export"):
        raise Refused(f"Unknown stage '{stage}'.")
    (_evaluate if stage == "eval" else _export)(folder)
    _check_lease(folder)
    folder.update_status(stages=list(dict.fromkeys([*folder.status().get("stages", []), stage])))


def _prepare(folder: RunFolder, shard: str | None) -> None:
    job = Job(folder.config())
    if shard is not None:
        job.prepare_data(parse_shard(shard))
        return
    job.prepare()
    job.record()


def _evaluate(folder: RunFolder) -> None:
    """The last checkpoint, on all of the validation and test splits."""
    from treadle.inference.scoring import describe, score
    from treadle.inference.trained import Trained

    trained = Trained.open(folder, "last")
    results = score(trained, ["validation", "test"])
    for split, figures in results.items():
        log.info(describe(f"step {trained.step:,}, {split}", figures))
    if not results:
        log.warning("data: the validation and test splits are empty, so nothing was evaluated.")
    _check_lease(folder)
    record = {"format": EVAL_FORMAT, "step": trained.step, "splits": results}
    write_json(folder.path / "eval.json", record)


def _export(folder: RunFolder) -> None:
    from treadle.inference.exporting import export
    from treadle.inference.trained import Trained

    trained, path = Trained.open(folder, "last"), folder.path / "export"
    _check_lease(folder)
    export(trained, path)
    log.info(f"Exported step {trained.step:,} to {path}")
    config = folder.config()
    plan = trained.plan.replace(config=config, callbacks=config.build("callbacks"))
    for callback in plan.callbacks.values():
        callback.on_export(folder, plan, path)


def _check_lease(folder: RunFolder) -> None:
    if number := os.environ.get(lease.ENVIRONMENT):
        lease.Lease(folder.path, int(number)).check()


def parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise Refused(f"--shard: '{text}' is not I/N with I from 0 to N-1, as in 0/4.")
    return int(index), int(count)
