"""The stages that run in a single process, from a run folder."""

from treadle.errors import Refused
from treadle.job import Job
from treadle.runs.folder import RunFolder


def run_stage(stage: str, folder: RunFolder, shard: str | None = None) -> None:
    if stage != "prepare":
        raise Refused(f"Unknown stage '{stage}'.")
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
