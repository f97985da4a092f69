"""Whether the devices, the host's memory and the disk are large enough."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.contracts.component import Finding
from treadle.contracts.hardware import host_memory
from treadle.store.checkpoints.catalog import Checkpoints
from treadle_tools.preflight import fit

if TYPE_CHECKING:
    from treadle.plan.plan import Plan

SHARED_MEMORY = Path("/dev/shm")
ENOUGH_SHARED_MEMORY = 2**30


def size(count: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20)):
        if count >= 2**power:
            return f"{count / 2**power:,.1f} {unit}"
    return f"{count / 1024:,.0f} KiB"


def device_memory(plan: Plan) -> Iterator[Finding]:
    memory, hardware = plan.memory(), plan.hardware
    if memory.fits:
        return
    whole = hardware.memory / (plan.shape[1] if hardware.kind == "cpu" else 1)
    message = f"each rank needs about {size(memory.total)}, and has {size(whole)} ({hardware.name}"
    message += ", a guess)" if hardware.origin == "guessed" else ")"
    message += f", of which {size(memory.available)} is usable."
    if memory.total <= whole:
        message += " That leaves little to spare."
    if not (fix := fit.fitting_overrides(plan)):
        message += " No setting makes it fit on so few devices."
        fix = fit.more_devices(plan)
    if any(line.startswith("optimizer=") for line in fix or ()):
        message += " Another optimizer changes the results a little."
    # The estimate can be a tenth off, so only what is surely too large stops the run.
    sure = memory.total > 1.1 * whole and hardware.origin != "guessed"
    yield Finding("error" if sure else "warning", "memory", message, " ".join(fix or ()))


def staging_bytes(plan: Plan) -> int:
    """The host memory in which a node holds its part of a checkpoint while that is written."""
    sharing = plan.world_size // plan.layout.replicas
    return int(plan.memory().checkpoint * min(1, plan.shape[1] / sharing))


def offloaded_bytes(plan: Plan) -> int:
    """The host memory in which a node trains: the state that it stages, and the gradients."""
    return staging_bytes(plan) * 4 // 3 if plan.layout.offload else 0


def host(plan: Plan) -> Iterator[Finding]:
    hardware, ranks = plan.hardware, plan.shape[1]
    if hardware.origin != "detected":
        return
    staged = staging_bytes(plan)
    if hardware.kind == "cpu":
        training = plan.memory().total * ranks if plan.memory().fits else 0
    else:
        training = offloaded_bytes(plan)
    if staged + training > (have := host_memory()):
        besides = f", besides {size(training)} for training" if training else ""
        message = (
            f"a save is staged in {size(staged)} of host memory{besides}, and there are "
            f"{size(have)}. Ask for more memory, or shard the run over more nodes."
        )
        yield Finding("error", "memory", message)
    if hardware.kind == "cuda" and ranks > 1 and SHARED_MEMORY.is_dir():
        free = shutil.disk_usage(SHARED_MEMORY).free
        if free < ENOUGH_SHARED_MEMORY:
            message = (
                f"/dev/shm has only {size(free)} free, and NCCL may need more. Enlarge it, as with "
                "`docker run --shm-size=16g`, or do without it."
            )
            yield Finding("warning", "launcher", message, "+launcher.env.NCCL_SHM_DISABLE=1")


def checkpoints_held(plan: Plan) -> int:
    """The most on disk at once."""
    counts = (callback.checkpoints_held(plan) for callback in plan.callbacks.values())
    return next((count for count in counts if count is not None), 1)


def free_disk(plan: Plan) -> int:
    folder = plan.config.dir
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free


def disk(plan: Plan) -> Iterator[Finding]:
    saved = Checkpoints(plan.config.dir / "checkpoints").list()
    if saved and saved[-1].step == plan.steps:
        return
    each, free, held = plan.memory().checkpoint, free_disk(plan), checkpoints_held(plan)
    if free < each * max(1, held - len(saved)):
        message = (
            f"a checkpoint takes {size(each)}, up to {held} are kept at once, and the disk of "
            f"{plan.config.dir.parent} has {size(free)} free. "
        ) + ("Set run.root to another disk." if free < each else "Keep fewer, or use another disk.")
        # A plan for other hardware is probably one for another disk.
        elsewhere = plan.assumed_hardware is not None and plan.hardware.origin != "detected"
        yield Finding("error" if free < each and not elsewhere else "warning", "run.root", message)
