"""What srun starts, once on each node: `python -m ...slurm.task STAGE RUN [I/N]`."""

import contextlib
import logging
import os
import signal
import sys
import traceback
from pathlib import Path

from treadle import Job, Refused, RunFolder, Supervisor, TreadleError
from treadle_plugins.launchers.attempts import run_alone, would_fail_again
from treadle_plugins.launchers.external import External
from treadle_plugins.launchers.platforms import RANK_VARIABLES
from treadle_plugins.launchers.slurm.scripts import CRASHED, FINAL, GPUS_PLANNED

log = logging.getLogger("treadle")

_OTHER_PLATFORMS = ("TORCHELASTIC_", "OMPI_COMM_WORLD_", "PET_", "NGC_ARRAY_", "SM_HOSTS")


def main(stage: str, path: str, shard: str | None = None) -> int:
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    # Only Slurm says where a task is: not a container's hooks, nor the shell that submitted it.
    for name in list(os.environ):
        if name in (*RANK_VARIABLES, "SLURM_PTY_PORT") or name.startswith(_OTHER_PLATFORMS):
            del os.environ[name]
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
        return FINAL if isinstance(error, Refused) else CRASHED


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
    if job.is_main and job.plan.hardware.kind == "cpu":
        _refuse_without_gpus()
    status = external.run(job, ["train"])
    # srun exits with the highest status of its tasks, so the first one decides.
    if status == 1 and job.is_main:
        return FINAL if would_fail_again(job) else CRASHED
    return status


def _refuse_without_gpus() -> None:
    """Unless the job was meant for CPUs. torch has found no GPU."""
    on_cpus = "To train without them: launcher.gpu=cpu"
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        problem = "the job has GPUs, but torch can't use them (`treadle doctor` says why)"
        if Path("/dev/nvidiactl").exists():
            raise Refused(f"launcher: {problem}. {on_cpus}")
        log.warning(f"warning: {problem}, so it trains on the CPU.")
    elif GPUS_PLANNED in os.environ:
        raise Refused(
            "launcher: the run was planned for GPUs, but Slurm gave the job none. See that "
            f"launcher.sbatch doesn't drop or replace the request for them. {on_cpus}"
        )


if __name__ == "__main__":
    for number in Supervisor.SIGNALS:
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    sys.exit(main(*sys.argv[1:]))
