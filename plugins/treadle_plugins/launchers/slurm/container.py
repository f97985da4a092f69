"""What a job's container must mount. By default, pyxis gives it none of the host's folders."""

import collections
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from treadle import Config, Refused
from treadle_plugins.launchers.slurm.scripts import plain

HUB_FOLDERS = ("HF_HOME", "HF_HUB_CACHE")
"""The variables that say where Hugging Face keeps the login and its downloads."""

_MOST_IN_ONE_FOLDER = 8
"""With more inputs side by side than this, their folder is mounted instead."""


def inputs_of(config: Config) -> dict[str, Path]:
    """By key, the files and folders of this machine that the run reads."""
    found: dict[str, Path] = {}
    for slot, settings in config.tree.items():
        if slot not in ("launcher", "run"):
            found |= dict(_paths_in(slot, settings))
    if parent := config.run.parent:
        run = re.sub(r"(/checkpoints/step-\d+/?|:\w+)$", "", str(parent))
        found |= dict(_paths_in("run.parent", run))
    from huggingface_hub import constants

    for name in HUB_FOLDERS:
        folder = Path(config.tree["launcher"].get("env", {}).get(name) or getattr(constants, name))
        if folder.is_dir():
            found[name] = folder.absolute()
    return found


def remote_folder(config: Config) -> Path | None:
    """Where a `file://` remote lies. Unless that is mounted, the copy ends with the container."""
    remote = config.run.remote or ""
    return Path(remote.removeprefix("file://")) if remote.startswith("file:///") else None


def options(image: str, shared: Mapping[str, Path], given: Sequence[str]) -> list[str]:
    """For srun. Each of `shared` appears at its own path, unless a `given` mount covers that."""
    targets = [Path(mount.split(":")[1] if ":" in mount else mount) for mount in given]
    wanted: dict[Path, str] = {}
    for key, path in shared.items():
        if not any(path.is_relative_to(target) for target in targets):
            wanted |= dict.fromkeys([path, *_link_targets(path)], key)
    neighbours = collections.Counter(path.parent for path in wanted)
    wanted = {
        path.parent if neighbours[path.parent] > _MOST_IN_ONE_FOLDER else path: key
        for path, key in wanted.items()
    }
    mounts = [
        f"{_mountable(path, key)}:{path}"
        for path, key in wanted.items()
        if not any(folder in wanted for folder in path.parents)
    ]
    return [f"--container-image={image}", f"--container-mounts={','.join([*mounts, *given])}"]


def _paths_in(key: str, value: object) -> Iterator[tuple[str, Path]]:
    """A config holds every local path as an absolute one, or as a `file://` URL."""
    if isinstance(value, Mapping | list | tuple):
        for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _paths_in(f"{key}.{name}", child)
    elif isinstance(value, str) and value.startswith(("/", "file:///")):
        value = value.removeprefix("file://")
        path = Path(value)
        if not os.path.exists(path):  # noqa: PTH110  (It is false, not an error, for long text.)
            # A pattern stands for files in a folder, and so does the prefix of a .bin and an .idx.
            path = Path(re.split(r"[*?[]", value)[0] + "_").parent
        if path != Path("/") and os.path.exists(path):  # noqa: PTH110
            yield key, path


def _link_targets(path: Path) -> list[Path]:
    """Where the links in a folder lead, as those in a corpus or a downloaded model often do."""
    if not path.is_dir():
        return []
    return [entry.resolve() for entry in path.iterdir() if entry.is_symlink() and entry.exists()]


def _mountable(path: Path, key: str) -> Path:
    if re.search("[,:]", plain(str(path), key)):
        raise Refused(f"{key}: {path} can't be mounted in a container: it holds ',' or ':'.")
    return path
