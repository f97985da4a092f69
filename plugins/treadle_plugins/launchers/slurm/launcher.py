"""Turns a job into a series of Slurm jobs."""

from __future__ import annotations

import dataclasses
import logging
import re
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, TypeAlias

from pydantic import Field

from treadle import Failed, Finding, Hardware, Job, Launcher, Plan, Refused, RunFolder, holds_secret
from treadle.data import locked
from treadle_plugins.launchers import platforms
from treadle_plugins.launchers.slurm import commands, container
from treadle_plugins.launchers.slurm.scripts import (
    GPUS_PLANNED,
    Options,
    Script,
    output_pattern,
    plain,
    seconds_in,
)
from treadle_plugins.launchers.slurm.submission import Submission

if TYPE_CHECKING:
    from treadle import Config, Examination

log = logging.getLogger("treadle")

_TASK = ["-P", "-m", "treadle_plugins.launchers.slurm.task"]
_Needs: TypeAlias = Literal["cpus", "an array", "one gpu", "all nodes"]
_ABOUT_GPUS = re.compile(r"gres.*|gpu.*|.*-per-gpu")
_RESERVED = {
    "nodes": "Use launcher.nodes.",
    "array": "Use launcher.prepare_shards.",
    "signal": "Use launcher.warn_before.",
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu"), "Use launcher.devices."),
    **dict.fromkeys(("output", "error", "open-mode"), "The logs are in the run folder."),
    **dict.fromkeys(("wrap", "wait", "clusters", "kill-on-invalid-dep"), "Leave it out."),
}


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
        return self.nodes, self._devices

    def hardware(self) -> Hardware:
        node = self._node(gpus=True)
        if self.gpu == "cpu" or (self.gpu is None and node and not node.gpus):
            memory = node.memory if node else 2**38
            return Hardware(kind="cpu", name="CPU", memory=memory, origin="guessed")
        if self.gpu:
            return Hardware.named(self.gpu, self._devices)
        # A site names its GPUs as it likes: `a100`, `nvidia_a100-sxm4-40gb`.
        words = re.split(r"[^a-z0-9]+", node.gpu_type.lower() if node else "")
        for name in [f"{a}-{b}" for a in words for b in words] + words + ["h100"]:
            try:
                found = Hardware.named(name, self._devices)
            except Refused:
                continue
            return dataclasses.replace(found, origin="guessed")
        raise AssertionError("the last name is always known")

    def check(self, plan: Plan) -> Iterator[Finding]:
        yield from self._mistakes()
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
        scripts = self._scripts(job)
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
            paths = [home / f"{_word(script.name)}.sbatch" for script in scripts]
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
        needs: _Needs = "one gpu" if needs_gpu else "cpus"
        script = self._script("step", needs, folder, shared, list(arguments))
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
        if found := [str(finding) for finding in self._mistakes()]:
            raise Refused("\n".join(found))
        self._refuse_to_submit(dry_run=False)
        shape = [f"launcher.nodes={self.nodes}", f"launcher.devices={self._devices}"]
        folder, command = examination.elsewhere(["launcher=external", *shape])
        shared = {"run.dir": folder, "run.cache": examination.cache}
        script = self._script("doctor", "all nodes", folder, shared, command[1:])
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
        patterns = [f"slurm-{_word(name)}.log" for name in dict.fromkeys(names)]
        patterns[0] = "slurm-shards*.log"
        return [file for pattern in patterns for file in sorted(folder.logs.glob(pattern))]

    @property
    def _devices(self) -> int:
        return 1 if self.devices == "auto" else self.devices

    def _scripts(self, job: Job) -> list[Script]:
        run, stages = job.folder.path, job.remaining_stages()
        shared = {"run.dir": run, "run.cache": job.config.cache}
        if self.image:
            shared |= container.inputs_of(job.config)
            if remote := container.remote_folder(job.config):
                shared["run.remote"] = remote

        def script(name: str, stage: str, needs: _Needs) -> Script:
            return self._script(name, needs, job.folder.logs, shared, [*_TASK, stage, str(run)])

        scripts = []
        prepared = job.folder.prepared()
        ready = prepared is not None and all(Path(s.path).exists() for s in prepared.stores)
        if not ready and (stages or "train" not in job.config.run.stages):
            if self.prepare_shards > 1:
                scripts.append(script("shards", "prepare", "an array"))
            scripts.append(script("prepare", "prepare", "cpus"))
        for stage in stages:
            if stage == "train":
                scripts.append(script(stage, stage, "all nodes"))
            else:
                needs_gpu = job.plan.stages[stage].needs_gpu
                scripts.append(script(stage, stage, "one gpu" if needs_gpu else "cpus"))
        return scripts

    def _script(
        self, name: str, needs: _Needs, logs: Path, shared: Mapping[str, Path], command: list[str]
    ) -> Script:
        """`shared` has, by key, the paths that the job must see."""
        run, whole = shared["run.dir"], needs == "all nodes"
        gpus = whole or needs == "one gpu"
        given, node = self._given(gpus), self._node(gpus)
        devices = self._devices if whole else 1
        own: dict[str, str | int | bool | None] = {
            "job-name": _word(f"{run.name[-60:]}-{name}"),
            "nodes": self.nodes if whole else 1,
            "ntasks-per-node": 1,
        }
        # The task sets the others, from variables that the job inherits.
        environment = {k: v for k, v in self.env.items() if not holds_secret(k, v)}
        if gpus and self.hardware().kind == "cuda":
            environment[GPUS_PLANNED] = str(devices)
            if not any(_asks_for_gpus(*option) for option in given.items()):
                own["gpus-per-node"] = devices
            share = node.cpus // (node.gpus or devices) if node else 4
            own["cpus-per-task"] = devices * max(1, min(8, share))
        else:
            own["cpus-per-task"] = max(devices, min(16, node.cpus // 2 if node else 8))
        if given.get("cpus-per-gpu"):
            del own["cpus-per-task"]
        log_name = f"slurm-{_word(name)}.log"
        if needs == "an array":
            own["array"] = f"0-{self.prepare_shards - 1}"
            log_name = f"slurm-{name}-%a.log"
        if name == "train":
            own |= {"signal": f"B:USR1@{self.warn_before}", "requeue": True}
        own |= {
            "chdir": plain(str(Path.cwd()), "the working directory"),
            "output": output_pattern(logs, log_name),
            "open-mode": "append",
            "kill-on-invalid-dep": "yes",
        }
        srun = [
            plain(self.python or ("python" if self.image else sys.executable), "launcher.python")
        ]
        if self.image:
            srun[:0] = container.options(self.image, shared, self.mounts)
            # The container has another home, and would look for these there.
            environment |= {key: str(shared[key]) for key in container.HUB_FOLDERS if key in shared}
        return Script(
            name=name,
            options={**own, **given},
            setup=self.setup,
            environment=environment,
            srun=[*srun, *command],
            requeues=(run, self.restarts) if name == "train" else None,
        )

    def _given(self, gpus: bool) -> Options:
        """The user's options for a job with or without GPUs."""
        named = {"partition": self.partition, "account": self.account, "time": self.time}
        options = {name: value for name, value in named.items() if value} | _spelled(self.sbatch)
        if gpus:
            return options
        kept = {name: value for name, value in options.items() if not _ABOUT_GPUS.fullmatch(name)}
        return kept | _spelled(self.cpu_sbatch)

    def _node(self, gpus: bool) -> commands.Node | None:
        partition = self._given(gpus).get("partition")
        return commands.node_of(str(partition) if partition else None)

    def _mistakes(self) -> Iterator[Finding]:
        for setting, options in (("sbatch", self.sbatch), ("cpu_sbatch", self.cpu_sbatch)):
            for name, value in _spelled(options).items():
                key = f"launcher.{setting}.{name}"
                if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                    message = f"{name!r} is not the long name of an option, as `mem-per-cpu` is."
                    yield Finding("error", f"launcher.{setting}", message)
                elif name in _RESERVED:
                    yield Finding("error", key, f"Treadle must set this. {_RESERVED[name]}")
                plain(str(value), key)
        for setting in ("partition", "account", "image", "python"):
            plain(getattr(self, setting) or "", f"launcher.{setting}")
        for name, text in self.env.items():
            plain(text, f"launcher.env.{name}")
        for mount in self.mounts:
            if "," in plain(mount, "launcher.mounts") or not self.image:
                problem = "holds a comma" if self.image else "needs a launcher.image"
                yield Finding("error", "launcher.mounts", f"'{mount}' {problem}.")
        if limit := self._given(gpus=True).get("time"):
            if (seconds := seconds_in(str(limit))) is None:
                message = f"{limit!r} is not minutes, HH:MM:SS or DAYS-HH:MM:SS."
                yield Finding("error", "launcher.time", message, "launcher.time=4:00:00")
            elif seconds <= self.warn_before:
                message = (
                    f"{self.warn_before} s leave no time to train in a job of {seconds:.0f} s."
                )
                fix = f"launcher.warn_before={max(1, int(seconds) // 5)}"
                yield Finding("error", "launcher.warn_before", message, fix)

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


def _word(name: str) -> str:
    """`name`, fit for a job or a file."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def _spelled(options: Options) -> dict[str, str | int | bool | None]:
    return {name.removeprefix("--").replace("_", "-"): value for name, value in options.items()}


def _asks_for_gpus(option: str, value: object) -> bool:
    """`gres` asks for other things too, such as `lscratch:100`."""
    if option == "gres":
        return bool(re.search(r"(^|,)(gres[:/])?gpu([:=,]|$)", str(value)))
    return option.startswith("gpus") and bool(value)
