"""Recovery as the core calls it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from treadle.config.resolved import Config
from treadle.errors import Refused
from treadle.store import lease
from treadle.store.folder import RunFolder
from treadle_tools.provenance.manifest import differences
from treadle_tools.recovery import fetching
from treadle_tools.recovery.copies import parent
from treadle_tools.recovery.mirror import Mirror
from treadle_tools.recovery.repair import repair

__all__ = ["mirrored", "parent", "recover"]


def recover(config: Config) -> None:
    folder = RunFolder(config.dir)
    if config.run.remote:
        _refuse_an_overlap(config.run.remote, folder)
    if _is_in_use(folder, wait=bool(config.run.remote)):
        return
    repair(folder, config)
    if config.run.remote and fetching.catch_up(folder, config):
        repair(folder, config)
    is_ours = folder.exists() and not differences(folder.manifest(), config)
    if config.run.remote and is_ours and folder.has_done(config.run.stages):
        # No stage is left to run, so nothing else would complete an upload that failed.
        with lease.hold(folder.path) as held, mirrored(config, held):
            pass


def _refuse_an_overlap(url: str, folder: RunFolder) -> None:
    """A mirror in the run folder is lost with it, and would copy its own copies."""
    if not url.startswith("file:///"):
        return
    remote, local = Path(url.removeprefix("file://")).resolve(), folder.path.resolve()
    if remote.is_relative_to(local) or local.is_relative_to(remote):
        raise Refused(
            f"run.remote: {url} overlaps the run's own folder, {folder.path}. The copy needs a "
            "folder of its own, best on another disk."
        )


def _is_in_use(folder: RunFolder, wait: bool) -> bool:
    """With `wait`, a holder that was killed a moment ago on another machine doesn't count."""
    if not folder.is_held():
        return False
    if wait:
        with contextlib.suppress(Refused):
            lease.refuse_if_live(lease.Lease.newest(folder.path))
            return False
    return True


@contextlib.contextmanager
def mirrored(config: Config, lease: lease.Lease) -> Iterator[None]:
    if not config.run.remote:
        yield
        return
    mirror = Mirror(config, lease)
    mirror.start()
    try:
        yield
    except Exception:
        mirror.finish(must_succeed=False)
        raise
    else:
        mirror.finish(must_succeed=True)
    finally:
        mirror.abandon()
