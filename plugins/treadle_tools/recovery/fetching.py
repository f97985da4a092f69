"""Brings a run folder up to date with its remote, before the run starts or resumes."""

import shutil
from pathlib import Path

from treadle.config.resolved import Config
from treadle.console import log
from treadle.errors import Refused
from treadle.files import sync_folder
from treadle.store import lease
from treadle.store.checkpoints.catalog import (
    MANIFEST,
    Checkpoints,
    Damaged,
    SavedCheckpoint,
    folder_name,
)
from treadle.store.folder import RunFolder
from treadle_tools.provenance.manifest import differences
from treadle_tools.recovery import layout, repair
from treadle_tools.recovery.layout import Ledger, RemoteCheckpoint, Standing
from treadle_tools.recovery.storage import Storage, Unavailable, retried

_DRAFT = ".fetching"
"""Downloads gather here, and then move into place. While it exists, a fetch is unfinished."""
_NEWEST_OF_ALL = 3
"""How many checkpoints to fetch of a run that keeps them all."""


def catch_up(folder: RunFolder, config: Config) -> bool:
    """Says whether it fetched anything."""
    assert config.run.remote is not None
    if not _may_fill(folder, config):
        return False
    storage, draft = Storage(config.run.remote, "run.remote"), folder.path / _DRAFT
    can_go_on = bool(folder.checkpoints.list()) and not draft.exists()
    try:
        standing = retried(lambda: Standing.of(storage, config), 10 if can_go_on else 60)
    except Unavailable as error:
        if can_go_on:
            return False  # The mirror keeps trying, and never writes over a remote that is ahead.
        raise Unavailable(
            f"{error} It may hold checkpoints, and this disk has none, so the run hasn't started. "
            "Run the command again once it answers. A new run can also begin without run.remote, "
            "and is uploaded when you add it."
        ) from None
    if not draft.exists():
        standing.refuse_a_twin(folder, storage.url)
        if not _is_behind(folder, standing):
            return False
    if standing.checkpoints:
        with lease.hold(folder.path):
            retried(lambda: _download(storage, config, draft))
            _move_in(draft, folder, standing.writer)
    return bool(standing.checkpoints)


def _may_fill(folder: RunFolder, config: Config) -> bool:
    """False for a folder that holds something else, which `Job.check_folder` then refuses."""
    if folder.exists():
        return not differences(folder.manifest(), config)
    others = (entry for entry in folder.path.glob("[!.]*") if entry.name != "logs")
    return not (folder.path.is_file() or any(others))


def _is_behind(folder: RunFolder, standing: Standing) -> bool:
    found = folder.checkpoints.list()
    sound = next((checkpoint for checkpoint in reversed(found) if _is_sound(checkpoint)), None)
    is_intact = sound is not None and sound == found[-1]
    if is_intact and Ledger.read(folder.path).is_current(standing):
        return False
    return standing.is_ahead_of(folder, sound.step if sound else -1)


def _is_sound(checkpoint: SavedCheckpoint) -> bool:
    try:
        checkpoint.verify()
    except Damaged:
        return False
    return not checkpoint.weights_only


def _download(storage: Storage, config: Config, draft: Path) -> None:
    listed = layout.committed_in(storage)
    log.info(f"Fetching step {listed[-1].step:,} from {storage.url}")
    problems, fetched = [], set()
    for remote in reversed(_wanted(storage, listed, config, draft)):
        place = draft / "checkpoints" / folder_name(remote.step)
        try:
            fetched.add(layout.download_checkpoint(storage, remote, place))
        except Damaged as error:
            problems.append(str(error))
    if problems and layout.committed_in(storage) != listed:
        raise Unavailable(f"run.remote: another process is still writing to {storage.url}.")
    if all(checkpoint.weights_only for checkpoint in fetched):
        raise Refused(
            "run.remote: no checkpoint there is sound, so the run can't resume:\n  "
            + "\n  ".join(problems)
            + "\nRestore one from a backup, or to start over, choose another run.remote."
        )
    for problem in problems:
        log.warning(f"{problem} Going on without it.")
    for stale in set(Checkpoints(draft / "checkpoints").list()) - fetched:
        stale.delete()
    # After the checkpoints were listed, so that the metrics reach at least as far as they do.
    for name in filter(layout.is_record, storage.files()):
        storage.download(name, draft / name)


def _wanted(
    storage: Storage, listed: list[RemoteCheckpoint], config: Config, draft: Path
) -> list[RemoteCheckpoint]:
    """All that the run has kept, since retention and roll-backs go by what the folder holds.

    Of a run that keeps every checkpoint, only the newest few and the best.
    """
    keeper = layout.retention(config)
    if keeper.get("keep_last") is not None:
        return listed
    steps = {remote.step for remote in listed[-_NEWEST_OF_ALL:]}
    if count := keeper.get("keep_best"):
        manifests = download_manifests(storage, listed, draft / ".listed")
        steps |= {c.step for c in manifests.ranked(keeper["metric"], keeper["mode"])[:count]}
    return [remote for remote in listed if remote.step in steps]


def download_manifests(
    storage: Storage, listed: list[RemoteCheckpoint], folder: Path
) -> Checkpoints:
    """Checkpoints without their tensors, from which to choose."""
    names = {folder_name(remote.step): remote for remote in listed}
    for checkpoint in Checkpoints(folder).list():
        if checkpoint.path.name not in names:
            checkpoint.delete()
    for name, remote in names.items():
        storage.download(f"{remote.folder}/{MANIFEST}", folder / name / MANIFEST)
    return Checkpoints(folder)


def _move_in(draft: Path, folder: RunFolder, writer: str | None) -> None:
    names = (str(file.relative_to(draft)) for file in draft.rglob("*") if file.is_file())
    # The manifest goes first: from then on this is a run folder, and no stranger's.
    record = sorted(filter(layout.is_record, names), key=lambda name: name != MANIFEST)
    for name in record:
        (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder.path / name)
    fetched = Checkpoints(draft / "checkpoints").list()
    steps = {checkpoint.step for checkpoint in fetched}
    for checkpoint in folder.checkpoints.list():
        if checkpoint.step in steps or checkpoint.step > max(steps):
            checkpoint.delete()
    for empty in (folder.checkpoints.path, folder.path / "model"):  # Object storage has none.
        empty.mkdir(exist_ok=True)
    for checkpoint in fetched:
        checkpoint.path.rename(folder.checkpoints.path / checkpoint.path.name)
    sync_folder(folder.checkpoints.path)
    Ledger(writer, {name: layout.version(folder.path / name) for name in record}).write(folder.path)
    newest = folder.checkpoints.list()[-1]
    repair.drop_damaged_status(folder)
    status = folder.status()
    # It may tell of a process that is gone, or of steps whose checkpoint didn't arrive whole.
    if status["state"] == "running" or status.get("step", 0) > newest.step:
        folder.update_status(state="stopped", step=newest.step, stages=[])
    shutil.rmtree(draft)
