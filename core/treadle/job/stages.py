"""Runs a stage that is a single process, from a run folder."""

import os

from treadle import tools
from treadle.errors import Refused
from treadle.job.job import Job
from treadle.plan.stages import build_stage
from treadle.store import lease
from treadle.store.folder import RunFolder


def run_stage(name: str, folder: RunFolder, shard: str | None = None) -> None:
    if name == "prepare":
        _prepare(folder, shard)
        return
    build_stage(name).run(folder)
    lease.check_inherited(folder.path)
    done = folder.status().get("stages", [])
    folder.update_status(stages=list(dict.fromkeys([*done, name])))
    if lease.ENVIRONMENT not in os.environ:  # No launcher is mirroring what the stage wrote.
        tools.recovery.recover(folder.config())


def _prepare(folder: RunFolder, shard: str | None) -> None:
    job = Job(folder.config())
    if shard is not None:
        job.prepare_data(parse_shard(shard))
        return
    job.prepare()
    job.record()


def parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise Refused(f"--shard: '{text}' is not I/N with I from 0 to N-1, as in 0/4.")
    return int(index), int(count)
