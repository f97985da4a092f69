"""Makes a run folder's small files again, from its checkpoints and the command that began it."""

import contextlib
import json
import shutil
from pathlib import Path

from treadle.config.resolved import Config
from treadle.console import log
from treadle.errors import Refused
from treadle.files import write_json
from treadle.job.job import Job
from treadle.plan.plan import Plan
from treadle.store import lease
from treadle.store.checkpoints.catalog import Damaged
from treadle.store.folder import RunFolder
from treadle_tools.provenance import manifest


def _repair_manifest(folder: RunFolder, config: Config) -> None:
    if not folder.has_lost_manifest():
        return
    stored = folder.config()
    if lines := manifest.differences({"identity": stored.identity}, config):
        raise Refused(
            f"run.dir: {folder.path} holds a different run, which has lost its manifest.json:\n  "
            + "\n  ".join(lines)
            + "\nChoose another run.dir. That run's own command repairs it."
        )
    file = folder.path / "manifest.json"
    with lease.hold(folder.path):
        file.unlink(missing_ok=True)
        manifest.record(folder, Plan.of(config), _saved_fingerprints(folder))
        rebuilt = folder.manifest() | {"rebuilt": True}
        if "inherit" not in stored.tree["run"]:  # Only the first release wrote none.
            rebuilt.pop("reading", None)
        write_json(file, rebuilt)
    log.warning(
        f"{file} was missing or damaged, and has been made again. The record of earlier attempts "
        "is lost; training isn't affected."
    )


def drop_damaged_status(folder: RunFolder) -> None:
    """Without one, the run resumes from its newest checkpoint, which tells if it had finished."""
    try:
        folder.status()
    except Refused:
        (folder.path / "status.json").unlink()
        log.warning(f"{folder.path / 'status.json'} was damaged, and is made again.")


def repair(folder: RunFolder, config: Config) -> None:
    """This leaves alone a folder that isn't this run's."""
    _repair_manifest(folder, config)
    if not folder.exists() or manifest.differences(folder.manifest(), config):
        return
    drop_damaged_status(folder)
    if not folder.checkpoints.list():
        return
    if damaged := _damaged_inputs(folder):
        _record_again(folder, config, damaged)
        names = " and ".join(str(file) for file in damaged)
        log.warning(f"{names} was missing or damaged, and has been made again.")


def _saved_fingerprints(folder: RunFolder) -> dict[str, str]:
    for checkpoint in reversed(folder.checkpoints.list()):
        with contextlib.suppress(Damaged):
            return dict(checkpoint.manifest["fingerprints"])
    return {}


def _is_sound(file: Path) -> bool:
    try:
        return bool(json.loads(file.read_bytes()))
    except (FileNotFoundError, ValueError):
        return False


def _damaged_inputs(folder: RunFolder) -> list[Path]:
    damaged = [] if _is_sound(folder.path / "data.json") else [folder.path / "data.json"]
    for file in (*folder.tokenizer.glob("*.json"), *folder.path.glob("model/*.json")):
        try:
            json.loads(file.read_bytes())
        except ValueError:
            damaged.append(file)
    if not folder.tokenizer.exists():
        damaged.append(folder.tokenizer)
    config = folder.path / "config.yaml"
    if not (config.exists() and config.stat().st_size):
        damaged.append(config)
    return damaged


def _record_again(folder: RunFolder, config: Config, damaged: list[Path]) -> None:
    """`Job.prepare` refuses unless what it makes has the fingerprints that the run began with."""
    job = Job(config, dry_run=True)  # Or it would begin by repairing the folder.
    job.prepare()
    with lease.hold(folder.path):
        for home in {file.parent for file in damaged} - {folder.path}:
            shutil.rmtree(home)
        job.record()
