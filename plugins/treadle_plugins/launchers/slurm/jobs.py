"""Which Slurm jobs a run needs, and the options that each asks for."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from treadle import Finding, Job, holds_secret
from treadle_plugins.launchers.slurm import commands, container
from treadle_plugins.launchers.slurm.scripts import (
    GPUS_PLANNED,
    Options,
    Script,
    output_pattern,
    plain,
    seconds_in,
)

if TYPE_CHECKING:
    from treadle_plugins.launchers.slurm.launcher import Slurm

_TASK = ["-P", "-m", "treadle_plugins.launchers.slurm.task"]
Needs: TypeAlias = Literal["cpus", "an array", "one gpu", "all nodes"]
_ABOUT_GPUS = re.compile(r"gres.*|gpu.*|.*-per-gpu")
_RESERVED = {
    "nodes": "Use launcher.nodes.",
    "array": "Use launcher.prepare_shards.",
    "signal": "Use launcher.warn_before.",
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu"), "Use launcher.devices."),
    **dict.fromkeys(("output", "error", "open-mode"), "The logs are in the run folder."),
    **dict.fromkeys(("wrap", "wait", "clusters", "kill-on-invalid-dep"), "Leave it out."),
}


def devices_of(slurm: Slurm) -> int:
    return 1 if slurm.devices == "auto" else slurm.devices


def scripts_of(slurm: Slurm, job: Job) -> list[Script]:
    run, stages = job.folder.path, job.remaining_stages()
    shared = {"run.dir": run, "run.cache": job.config.cache}
    if slurm.image:
        shared |= container.inputs_of(job.config)
        if remote := container.remote_folder(job.config):
            shared["run.remote"] = remote

    def script(name: str, stage: str, needs: Needs) -> Script:
        return script_for(slurm, name, needs, job.folder.logs, shared, [*_TASK, stage, str(run)])

    scripts = []
    prepared = job.folder.prepared()
    ready = prepared is not None and all(Path(s.path).exists() for s in prepared.stores)
    if not ready and (stages or "train" not in job.config.run.stages):
        if slurm.prepare_shards > 1:
            scripts.append(script("shards", "prepare", "an array"))
        scripts.append(script("prepare", "prepare", "cpus"))
    for stage in stages:
        if stage == "train":
            scripts.append(script(stage, stage, "all nodes"))
        else:
            needs_gpu = job.plan.stages[stage].needs_gpu
            scripts.append(script(stage, stage, "one gpu" if needs_gpu else "cpus"))
    return scripts


def script_for(
    slurm: Slurm,
    name: str,
    needs: Needs,
    logs: Path,
    shared: Mapping[str, Path],
    command: list[str],
) -> Script:
    """`shared` has, by key, the paths that the job must see."""
    run, whole = shared["run.dir"], needs == "all nodes"
    gpus = whole or needs == "one gpu"
    given, node = _given(slurm, gpus), node_for(slurm, gpus)
    devices = devices_of(slurm) if whole else 1
    own: dict[str, str | int | bool | None] = {
        "job-name": word(f"{run.name[-60:]}-{name}"),
        "nodes": slurm.nodes if whole else 1,
        "ntasks-per-node": 1,
    }
    # The task sets the others, from variables that the job inherits.
    environment = {k: v for k, v in slurm.env.items() if not holds_secret(k, v)}
    if gpus and slurm.hardware().kind == "cuda":
        environment[GPUS_PLANNED] = str(devices)
        if not any(_asks_for_gpus(*option) for option in given.items()):
            own["gpus-per-node"] = devices
        share = node.cpus // (node.gpus or devices) if node else 4
        own["cpus-per-task"] = devices * max(1, min(8, share))
    else:
        own["cpus-per-task"] = max(devices, min(16, node.cpus // 2 if node else 8))
    if given.get("cpus-per-gpu"):
        del own["cpus-per-task"]
    log_name = f"slurm-{word(name)}.log"
    if needs == "an array":
        own["array"] = f"0-{slurm.prepare_shards - 1}"
        log_name = f"slurm-{name}-%a.log"
    if name == "train":
        own |= {"signal": f"B:USR1@{slurm.warn_before}", "requeue": True}
    own |= {
        "chdir": plain(str(Path.cwd()), "the working directory"),
        "output": output_pattern(logs, log_name),
        "open-mode": "append",
        "kill-on-invalid-dep": "yes",
    }
    srun = [plain(slurm.python or ("python" if slurm.image else sys.executable), "launcher.python")]
    if slurm.image:
        srun[:0] = container.options(slurm.image, shared, slurm.mounts)
        # The container has another home, and would look for these there.
        environment |= {key: str(shared[key]) for key in container.HUB_FOLDERS if key in shared}
    return Script(
        name=name,
        options={**own, **given},
        setup=slurm.setup,
        environment=environment,
        srun=[*srun, *command],
        requeues=(run, slurm.restarts) if name == "train" else None,
    )


def _given(slurm: Slurm, gpus: bool) -> Options:
    """The user's options for a job with or without GPUs."""
    named = {"partition": slurm.partition, "account": slurm.account, "time": slurm.time}
    options = {name: value for name, value in named.items() if value} | _spelled(slurm.sbatch)
    if gpus:
        return options
    kept = {name: value for name, value in options.items() if not _ABOUT_GPUS.fullmatch(name)}
    return kept | _spelled(slurm.cpu_sbatch)


def node_for(slurm: Slurm, gpus: bool) -> commands.Node | None:
    partition = _given(slurm, gpus).get("partition")
    return commands.node_of(str(partition) if partition else None)


def mistakes(slurm: Slurm) -> Iterator[Finding]:
    for setting, options in (("sbatch", slurm.sbatch), ("cpu_sbatch", slurm.cpu_sbatch)):
        for name, value in _spelled(options).items():
            key = f"launcher.{setting}.{name}"
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                message = f"{name!r} is not the long name of an option, as `mem-per-cpu` is."
                yield Finding("error", f"launcher.{setting}", message)
            elif name in _RESERVED:
                yield Finding("error", key, f"Treadle must set this. {_RESERVED[name]}")
            plain(str(value), key)
    for setting in ("partition", "account", "image", "python"):
        plain(getattr(slurm, setting) or "", f"launcher.{setting}")
    for name, text in slurm.env.items():
        plain(text, f"launcher.env.{name}")
    for mount in slurm.mounts:
        if "," in plain(mount, "launcher.mounts") or not slurm.image:
            problem = "holds a comma" if slurm.image else "needs a launcher.image"
            yield Finding("error", "launcher.mounts", f"'{mount}' {problem}.")
    if limit := _given(slurm, gpus=True).get("time"):
        if (seconds := seconds_in(str(limit))) is None:
            message = f"{limit!r} is not minutes, HH:MM:SS or DAYS-HH:MM:SS."
            yield Finding("error", "launcher.time", message, "launcher.time=4:00:00")
        elif seconds <= slurm.warn_before:
            message = f"{slurm.warn_before} s leave no time to train in a job of {seconds:.0f} s."
            fix = f"launcher.warn_before={max(1, int(seconds) // 5)}"
            yield Finding("error", "launcher.warn_before", message, fix)


def word(name: str) -> str:
    """`name`, fit for a job or a file."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def _spelled(options: Options) -> dict[str, str | int | bool | None]:
    return {name.removeprefix("--").replace("_", "-"): value for name, value in options.items()}


def _asks_for_gpus(option: str, value: object) -> bool:
    """`gres` asks for other things too, such as `lscratch:100`."""
    if option == "gres":
        return bool(re.search(r"(^|,)(gres[:/])?gpu([:=,]|$)", str(value)))
    return option.startswith("gpus") and bool(value)
