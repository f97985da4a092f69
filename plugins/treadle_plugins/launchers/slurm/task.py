"""What srun starts, once on each node: `python -m ...slurm.task STAGE RUN [I/N]`."""

import contextlib
import logging
import os
import signal
import sys
import traceback
from pathlib import Path

from treadle import Job, Refused, RunFolder, TreadleError
from treadle_plugins.launchers.attempts import run_alone, would_fail_again
from treadle_plugins.launchers.external import External
from treadle_plugins.launchers.processes import STOPPING
from treadle_plugins.launchers.slurm.scripts import CRASHED

log = logging.getLogger("treadle")


def main(stage: str, path: str, shard: str | None = None) -> int:
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    job = None
    try:
        job = Job(RunFolder(Path(path)).config())
        os.environ.update(job.plan.launcher.env)  # A container's own values hide the script's.
        return _train(job) if stage == "train" else _run_single(job, stage, shard)
    except Exception as error:
        known = isinstance(error, TreadleError)
        log.error(f"error: {error}" if known else traceback.format_exc().rstrip())
        if job and not int(os.environ.get("SLURM_PROCID", 0)):
            with contextlib.suppress(TreadleError):
                if job.folder.state() != "running":  # If it is, another process has the run.
                    job.mark_failed(f"{stage}: {error}")
        return 2 if isinstance(error, Refused) else CRASHED


def _run_single(job: Job, stage: str, shard: str | None) -> int:
    if shard is not None:
        index, count = map(int, shard.split("/"))
        job.prepare_data((index, count))
        return 0
    with job.hold():
        if stage == "prepare":
            job.prepare()
            job.record()
            return 0
        return run_alone(job, stage)


def _train(job: Job) -> int:
    # From here on, the allocation is what a hand-written srun would have made.
    given = job.plan.launcher
    devices = 1 if given.devices == "auto" else given.devices
    external = External(nodes=given.nodes, devices=devices, env=given.env)
    job.plan = job.plan.replace(launcher=external)
    has_gpus = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    if has_gpus and job.is_main and job.plan.hardware.kind == "cpu":
        problem = "the job has GPUs, but torch can't use them (`treadle doctor` says why)"
        if Path("/dev/nvidiactl").exists():
            raise Refused(f"launcher: {problem}. To train without them: launcher.gpu=cpu")
        log.warning(f"warning: {problem}, so it trains on the CPU.")
    status = external.run(job, ["train"])
    # srun exits with the highest status of its tasks, so the first one decides.
    return CRASHED if status == 1 and job.is_main and not would_fail_again(job) else status


if __name__ == "__main__":
    for number in STOPPING:
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    sys.exit(main(*sys.argv[1:]))
