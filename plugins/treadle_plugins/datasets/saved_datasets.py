"""Folders that `datasets` wrote with `save_to_disk`."""

import json
from pathlib import Path
from typing import Any

from treadle import Refused, Split
from treadle_plugins.datasets.files import File, printable

METADATA = {
    "state.json": b'"_data_files"',
    "dataset_info.json": b'"_type"',
    "dataset_dict.json": b'"splits"',
}
"""The files beside the data, each with a key that tells it from another file of that name."""

_HELD_OUT: dict[str, Split] = {
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    "test": "test",
}


def _entry(file: Path, name: str) -> Any:
    try:
        return json.loads(file.read_bytes())[name]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_metadata(path: str, head: bytes) -> bool:
    """Whether `save_to_disk` wrote the file that begins with `head`, to describe its folder."""
    key = METADATA.get(Path(path).name)
    return key is not None and key in head


def data_files(folder: Path) -> list[File] | None:
    """The Arrow files of a saved `Dataset`, without the caches of `map`. None for other folders."""
    if not isinstance(entries := _entry(folder / "state.json", "_data_files"), list):
        return None
    paths = [folder / Path(str(entry["filename"])).name for entry in entries]
    for path in paths:
        if not path.is_file():
            raise Refused(
                f"{printable(path)} is missing, though state.json lists it. Copy the folder again."
            )
    return [File.at(path, name=path.name) for path in paths]


def split_names(folder: Path) -> list[str] | None:
    """The splits of a saved `DatasetDict`, each of which is a folder. None for other folders."""
    if not isinstance(names := _entry(folder / "dataset_dict.json", "splits"), list):
        return None
    for name in names:
        if not (folder / str(name) / "state.json").is_file():
            raise Refused(
                f"{printable(folder / str(name))} has no state.json, though dataset_dict.json "
                "lists that split. Copy the folder again."
            )
    return names


def held_out_as(name: str) -> Split | None:
    """What a saved split of this name is for, if not for training."""
    return _HELD_OUT.get(name.lower())
