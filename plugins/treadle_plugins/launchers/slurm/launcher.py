"""The Slurm launcher: its settings, and submitting, following and cancelling its jobs."""

from __future__ import annotations

import dataclasses
import logging
import re
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from treadle import Failed, Finding, Hardware, Job, Launcher, Plan, Refused, RunFolder
from treadle.data import locked
from treadle_plugins.launchers import platforms
from treadle_plugins.launchers.slurm import commands, container, jobs
from treadle_plugins.launchers.slurm.scripts import (
    output_pattern,
)
from treadle_plugins.launchers.slurm.submission import Submission

if TYPE_CHECKING:
    from treadle import Config, Examination

log = logging.getLogger("treadle")


@dataclass(kw_only=True)
class Slurm(Launcher):
    """Submits each stage as a job that waits for the one before it, and returns.

    Training saves before its time limit or a preemption, and requeues itself until it is done.
    The run folder, the cache and the data must be on a file system that the nodes share.
    `devices=auto` is one for each node.
    """

    restarts: Annotated[int, Field(ge=0)] = 2
    """How many times to requeue after crashes with no new checkpoint between them."""
    partition: str | None = None
    """The default is the cluster's."""
    account: str | None = None
    """The account to charge."""
    time: str | None = None
    """The limit for each job, as sbatch takes it: `4:00:00`. The default is the partition's."""
    warn_before: Annotated[int, Field(ge=1, le=65535)] = 300
    """Seconds before the time limit at which to save and requeue."""
    gpu: str | None = None
    """What preflight plans for, such as `a100-40gb`, if the partition doesn't say. `cpu` asks
    Slurm for no GPUs."""
    setup: Sequence[str] = ()
    """Lines of bash that each job runs first, such as `module load cuda`."""
    image: str | None = None
    """A container image for pyxis, in which Treadle is installed."""
    mounts: Sequence[str] = ()
    """`SOURCE:TARGET` for the container, besides the paths that the recipe names."""
    python: str | None = None
    """The interpreter on the nodes. The default is this one, or `python` in an image."""
    prepare_shards: Annotated[int, Field(ge=1)] = 4
    """The size of the job array that encodes the data. With 1 there is no array."""
    sbatch: Mapping[str, str | int | bool | None] = field(default_factory=dict)
    """Other options by their long names: `{"qos": "high", "exclusive": True}`. Null drops one."""
    cpu_sbatch: Mapping[str, str | int | bool | None] = field(default_factory=dict)
    """Changes to those options for the jobs that need no GPU: `{"partition": "cpu"}`."""

    submits: ClassVar[bool] = True

    def shape(self, hardware: Hardware) -> tuple[int, int]:
        return self.nodes, jobs.devices_of(self)

    def hardware(self) -> Hardware:
        node = jobs.node_for(self, gpus=True)
        if self.gpu == "cpu" or (self.gpu is None and node and not node.gpus):
            memory = node.memory if node else 2**38
            return Hardware(kind="cpu", name="CPU", memory=memory, origin="guessed")
        if self.gpu:
            return Hardware.named(self.gpu, jobs.devices_of(self))
        # A site names its GPUs as it likes: `a100`, `nvidia_a100-sxm4-40gb`.
        words = re.split(r"[^a-z0-9]+", node.gpu_type.lower() if node else "")
        for name in [f"{a}-{b}" for a in words for b in words] + words + ["h100"]:
            try:
                found = Hardware.named(name, jobs.devices_of(self))
            except Refused:
                continue
            return dataclasses.replace(found, origin="guessed")
        raise AssertionError("the last name is always known")

    def check(self, plan: Plan) -> Iterator[Finding]:
        yield from jobs.mistakes(self)
        output_pattern(plan.config.dir, "")
        if "shards" in plan.run.stages:
            message = (
                "'shards' is the name of Slurm's job array. Write the stage as PACKAGE:shards."
            )
            yield Finding("error", "run.stages", message)

    def launch(self, job: Job) -> int:
        self.submit_run(job, after=())
        return 0

    def submit_run(self, job: Job, after: Sequence[str]) -> list[str]:
        """Queue what remains of a run behind the jobs `after`. Returns the job that ends it."""
        self._refuse_to_submit(job.dry_run)
        scripts = jobs.scripts_of(self, job)
        texts = [script.text() for script in scripts]
        job.folder.logs.mkdir(parents=True, exist_ok=True)
        with locked(job.folder.path / ".submission", "submitting this run"):
            submission, shown = Submission(job.folder), shlex.quote(str(job.folder.path))
            if (state := submission.state()) in ("queued", "running"):
                log.info(f"This run is already {state}, so nothing was submitted.")
                log.info(f"To change its settings, first: treadle cancel {shown}")
                return submission.active()[-1:]
            if not scripts:
                log.info("This run is already finished, so there is nothing to do.")
                return []
            job.refuse_if_running()
            job.record()
            job.config.cache.mkdir(parents=True, exist_ok=True)
            if self.image and (remote := container.remote_folder(job.config)):
                remote.mkdir(parents=True, exist_ok=True)  # Only what exists can be mounted.
            (home := job.folder.path / "slurm").mkdir(exist_ok=True)
            paths = [home / f"{jobs.word(script.name)}.sbatch" for script in scripts]
            for path, text in zip(paths, texts, strict=True):
                path.write_text(text, encoding="utf-8")
            if job.dry_run:
                print(*(f"Wrote {path}" for path in paths), sep="\n")
                return []
            if job.folder.state() in ("failed", "stopped"):
                job.folder.update_status(state="created", message="")
            try:
                submission.submit(list(zip(scripts, paths, strict=True)), after)
            except Refused as error:
                job.mark_failed(str(error).splitlines()[-1])
                raise
        listed = ", ".join(f"{each['stage']} (job {each['id']})" for each in submission.jobs)
        log.info(f"Submitted {listed}. To follow or stop the run:")
        log.info(f"  treadle logs {shown}\n  treadle cancel {shown}")
        return [submission.jobs[-1]["id"]]

    def submit_command(
        self,
        arguments: Sequence[str],
        *,
        folder: Path,
        runs: Sequence[Config],
        paths: Sequence[Path],
        needs_gpu: bool,
        after: Sequence[str],
        dry_run: bool,
    ) -> list[str]:
        """As `submit_run`, for one Python process that reads `paths` and the inputs of `runs`.

        The script and the log go in `folder`, which `cancel` takes in place of a run's.
        """
        self._refuse_to_submit(dry_run)
        shared = {"run.dir": folder.parent, "run.cache": runs[0].cache}
        if self.image:
            shared |= {str(path): path for path in paths}
            for config in runs:
                inputs = container.inputs_of(config)
                shared |= {f"{config.dir.name}: {key}": path for key, path in inputs.items()}
                shared |= {key: inputs[key] for key in container.HUB_FOLDERS if key in inputs}
        needs: jobs.Needs = "one gpu" if needs_gpu else "cpus"
        script = jobs.script_for(self, "step", needs, folder, shared, list(arguments))
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / ".submission", "submitting this step"):
            submission = Submission(RunFolder(folder))
            if active := submission.active():
                log.info(f"Job {active[0]} is already queued or running.")
                return active
            (home := folder / "slurm").mkdir(exist_ok=True)
            (path := home / "step.sbatch").write_text(script.text(), encoding="utf-8")
            if dry_run:
                print(f"Wrote {path}")
                return []
            submission.submit([(script, path)], after)
        number = submission.jobs[0]["id"]
        log.info(f"Submitted job {number}. Its log will be {folder / 'slurm-step.log'}")
        return [number]

    def examine(self, examination: Examination) -> int:
        if found := [str(finding) for finding in jobs.mistakes(self)]:
            raise Refused("\n".join(found))
        self._refuse_to_submit(dry_run=False)
        shape = [f"launcher.nodes={self.nodes}", f"launcher.devices={jobs.devices_of(self)}"]
        folder, command = examination.elsewhere(["launcher=external", *shape])
        shared = {"run.dir": folder, "run.cache": examination.cache}
        script = jobs.script_for(self, "doctor", "all nodes", folder, shared, command[1:])
        script = dataclasses.replace(script, options={"time": 15, **script.options})
        (path := folder / "doctor.sbatch").write_text(script.text(), encoding="utf-8")
        number = commands.submit(path, script.options)
        log.info(f"Waiting for job {number}.")
        try:
            job = {number: str(script.options["job-name"])}
            while any(listing.is_active for listing in commands.listings(job)):
                time.sleep(2)
        except BaseException:
            commands.cancel([number])
            raise
        if examination.collect(folder):
            return examination.status
        output = folder / "slurm-doctor.log"
        said = output.read_text(errors="replace").rstrip() if output.exists() else ""
        raise Failed(said or f"Job {number} left no log. Do the nodes share {folder}?")

    @classmethod
    def state(cls, folder: RunFolder) -> str | None:
        return Submission(folder).state()

    @classmethod
    def cancel(cls, folder: RunFolder) -> bool:
        return Submission(folder).cancel()

    @classmethod
    def logs(cls, folder: RunFolder) -> list[Path]:
        names = ["shards", "prepare", "train", *folder.status().get("stages", [])]
        names += [job["stage"] for job in Submission(folder).jobs]
        patterns = [f"slurm-{jobs.word(name)}.log" for name in dict.fromkeys(names)]
        patterns[0] = "slurm-shards*.log"
        return [file for pattern in patterns for file in sorted(folder.logs.glob(pattern))]

    def _refuse_to_submit(self, dry_run: bool) -> None:
        if (place := platforms.detect()) and place.count > 1:
            raise Refused(
                f"launcher: slurm submits jobs, but {place.platform} has already started "
                f"{place.count} copies of this command. Try: launcher=external"
            )
        if not (dry_run or commands.is_installed()):
            raise Refused(
                "launcher: sbatch is not on the PATH. Run this on the cluster's login node, or "
                "add --dry-run to only write the scripts."
            )
