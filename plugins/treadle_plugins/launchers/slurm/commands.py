"""Talks to Slurm through sbatch, squeue, scancel and sinfo, which need no accounting database."""

import functools
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle import Failed, Refused

log = logging.getLogger("treadle")

_KEPT_IN_A_JOB = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_VARIABLE_OF = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}
_ENDED = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
)  # fmt: skip


@dataclass(frozen=True)
class Listing:
    """A job, or some tasks of a job array, as squeue shows it."""

    id: str
    state: str
    reason: str

    @property
    def is_active(self) -> bool:
        return self.state not in _ENDED and self.reason != "DependencyNeverSatisfied"


@dataclass(frozen=True)
class Node:
    """The smallest of a partition's nodes, or of those that have GPUs."""

    cpus: int
    memory: int
    gpus: int
    gpu_type: str


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def submit(script: Path, options: Collection[str], after: Sequence[str] = ()) -> str:
    """Returns the job's id. `options` are the names of those that the script sets."""
    # sbatch lets variables override a script, and would pass on those of a job that it runs in.
    overriding = {f"SBATCH_{_VARIABLE_OF.get(o, o).upper().replace('-', '_')}" for o in options}
    nested = "SLURM_JOB_ID" in os.environ
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in overriding
        and not (nested and name.startswith(("SLURM_", "SRUN_")) and name not in _KEPT_IN_A_JOB)
    }
    chain = [f"--dependency=afterok:{':'.join(after)}"] if after else []
    done = _run(["sbatch", "--parsable", *chain, str(script)], environment)
    # Some sites' wrappers print more than the id.
    ids = re.findall(r"^(\d+)(?:;.*)?$", done.stdout, re.MULTILINE)
    if done.returncode or not ids:
        raise Refused(f"sbatch refused {script}:\n{(done.stderr + done.stdout).rstrip()}")
    if done.stderr.strip():
        log.info(done.stderr.rstrip())
    return str(ids[-1])


def listings(names: Mapping[str, str]) -> list[Listing]:
    """Those of the jobs, given as names by id, that Slurm still remembers. Ids get reused."""
    if not names:
        return []
    columns, jobs = "--format=%F|%T|%r|%j", f"--jobs={','.join(names)}"
    done = _run(["squeue", "--noheader", "--all", "--states=all", columns, jobs])
    if done.returncode and "Invalid job id" not in done.stderr:
        raise Failed(f"squeue failed: {done.stderr.strip()}")
    rows = (line.split("|", 3) for line in done.stdout.splitlines())
    return [Listing(*row[:3]) for row in rows if len(row) == 4 and names.get(row[0]) == row[3]]


def cancel(ids: Sequence[str]) -> None:
    if ids and (done := _run(["scancel", "--quiet", *ids])).returncode:
        raise Failed(f"scancel failed: {done.stderr.strip()}")


@functools.cache
def node_of(partition: str | None) -> Node | None:
    """None if Slurm isn't here, or doesn't know the partition. None names the default one."""
    try:
        done = _run(["sinfo", "--noheader", "--exact", "--format=%P|%c|%m|%G"], timeout=10)
    except Failed:
        return None
    nodes = []
    for name, cpus, memory, resources in re.findall(r"(.+)\|(\d+)\+?\|(\d+)\+?\|(.*)", done.stdout):
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            gpus = re.findall(r"(?:^|,)gpu:(?:([^:(,]+):)?(\d+)", resources)
            count, kind = sum(int(n) for _, n in gpus), gpus[0][0] if gpus else ""
            nodes.append(Node(int(cpus), int(memory) * 2**20, count, kind))
    return min(nodes, key=lambda n: (not n.gpus, n.cpus / (n.gpus or 1)), default=None)


def _run(
    command: Sequence[str], environment: Mapping[str, str] | None = None, timeout: float = 300
) -> subprocess.CompletedProcess[str]:
    # Defaults that a user has set for listing or cancelling jobs would filter ours out.
    filters = ("SQUEUE_", "SINFO_", "SCANCEL_")
    given = environment or {k: v for k, v in os.environ.items() if not k.startswith(filters)}
    try:
        return subprocess.run(
            command,
            env=given,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failed(f"{command[0]} failed: {error}") from None
