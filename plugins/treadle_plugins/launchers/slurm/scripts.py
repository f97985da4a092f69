"""The text of job scripts. Only the user's set-up lines are code; all else is quoted."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from treadle import Refused

Options: TypeAlias = Mapping[str, str | int | bool | None]

CRASHED = 75
"""A task's exit status after a failure that another attempt might get past."""
FINAL = 2
"""A task's exit status after any other. It can't be 1, which srun gives for failures of its own,
and for a step in which any process ran out of memory."""
GPUS_PLANNED = "TREADLE_SLURM_GPUS"
"""Set for a job that was planned for GPUs."""

# srun doesn't inherit the number of CPUs, but does inherit `--export=NONE`, which would undo the
# set-up lines. And it must not kill ranks that are still saving.
_SRUN = """\
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \\
    --export=ALL --kill-on-bad-exit=0 --wait=0"""

_REQUEUING = """\
# Your defaults for these commands could hide this job from them.
unset "${!SQUEUE_@}" "${!SCANCEL_@}"
# A busy controller fails now and then.
retry() {
    for pause in 1 2 4 8 16 32; do
        "$@" && return
        sleep "$pause"
    done
    "$@"
}

# Pass a warning of the time limit on to the ranks, and wait while they save.
pass_on() { interrupted=1; retry scancel --quiet --signal="$1" "$SLURM_JOB_ID"; }
trap 'pass_on USR1' USR1
trap 'pass_on TERM' TERM
@SRUN@ &
step=$! interrupted=1
while ((interrupted)); do
    interrupted=0
    wait "$step"
    status=$?
done

case $status in
    0 | 2 | 130) exit "$status" ;; # Done, or it would only fail again.
    138 | 140 | 143) ending=signal limit=5 ;; # The time limit, or a preemption.
    *) ending=crash limit=@RESTARTS@ ;;
esac
# A job that was cancelled, or that Slurm has requeued itself, is no longer running.
if ! state=$(retry squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T); then
    echo "Not requeuing: squeue doesn't answer. The same treadle command resumes the run." >&2
    exit "$status"
fi
[[ $state == RUNNING ]] || exit "$status"

# Give up on a run that keeps ending at the same checkpoint.
checkpoints=("$run"/checkpoints/step-*)
ending="$SLURM_JOB_ID $ending at ${checkpoints[${#checkpoints[@]} - 1]##*/}"
echo "$ending" >>"$run/slurm/endings"
if (($(grep -cxF "$ending" "$run/slurm/endings") > limit)); then
    echo "Not requeuing: the job has ended $((limit + 1)) time(s) without a new checkpoint." >&2
    exit "$status"
fi
echo "Requeuing after exit status $status." >&2
retry scontrol requeue "$SLURM_JOB_ID" ||
    echo "Slurm didn't requeue the job. The same treadle command resumes the run." >&2
exit "$status"
"""


@dataclass(frozen=True, kw_only=True)
class Script:
    """One job: sbatch's options, then one `srun`."""

    name: str
    options: Options
    setup: Sequence[str]
    environment: Mapping[str, str]
    srun: Sequence[str]
    """Options for srun, and the command."""
    requeues: tuple[Path, int] | None = None
    """The run folder and the crashes to allow, for a job that goes on until it is done."""

    def text(self) -> str:
        lines = ["#!/bin/bash"]
        lines += [
            _directive(*o) for o in self.options.items() if o[1] is not None and o[1] is not False
        ]
        lines += ["", "# Written by Treadle, which replaces it at each submission."]
        if self.setup:
            lines += ["set -e", *self.setup, "set +e"]
        lines += [
            f"export {name}={shlex.quote(plain(value, f'launcher.env.{name}'))}"
            for name, value in self.environment.items()
        ]
        srun = f"{_SRUN} \\\n    {shlex.join(self.srun)}"
        if "array" in self.options:
            srun += ' "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"'
        if self.requeues is None:
            return "\n".join([*lines, "", srun, ""])
        folder, restarts = self.requeues
        ending = _REQUEUING.replace("@RESTARTS@", str(restarts)).replace("@SRUN@", srun)
        return "\n".join([*lines, f"run={shlex.quote(str(folder))}", "", ending])


def plain(text: str, key: str) -> str:
    """`text`, unless it could break out of its line."""
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise Refused(
            f"{key}: {text!r} holds a line break or another control character, which can't go "
            "into a job script. Leave it out."
        )
    return text


def output_pattern(folder: Path, name: str) -> str:
    """For sbatch's --output, in which `%` is a field and a backslash turns fields off."""
    if "\\" in plain(str(folder), "run.dir"):
        raise Refused(f"run.dir: Slurm can't write logs in {folder}: it holds a backslash.")
    return f"{str(folder).replace('%', '%%')}/{name}"


def seconds_in(time: str) -> float | None:
    """The length of a time limit in any of sbatch's forms, or None if it isn't one."""
    if time.lower() in ("infinite", "unlimited"):
        return float("inf")
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", time, re.ASCII)):
        return None
    days, *parts = match.groups()
    numbers = [int(part) for part in parts if part]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    total = int(days or 0) * 86400 + sum(n * unit for n, unit in zip(numbers, units, strict=False))
    return total or float("inf")


def _directive(name: str, value: object) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    text = plain(str(value), f"launcher: --{name}")
    if not re.fullmatch(r"[\w%+,./:=@-]+", text, re.ASCII):
        # sbatch reads these lines itself: it expands nothing, and a backslash escapes anything.
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}"
