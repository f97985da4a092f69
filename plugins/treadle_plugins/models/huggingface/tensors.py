"""Safetensors files, read and written a few tensors at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from treadle import Refused
from treadle_plugins.models.huggingface.source import INDEX, KEY, WEIGHTS, write_json

if TYPE_CHECKING:
    from torch import Tensor

FLOATS = ("F64", "F32", "F16", "BF16")
"""The types in which weights can be trained."""

FILE_BYTES = 2 << 30
"""The size at which an export starts another file, and so the most that it holds in memory."""


class StoredTensors:
    """Opening reads only the files' headers. `rename` gives each tensor its name here."""

    def __init__(self, files: Sequence[Path], rename: Callable[[str], str] = str) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.types: dict[str, str] = {}
        self.repeated: list[str] = []
        for path in files:
            try:
                with safe_open(path, "numpy") as file:
                    for stored in file.keys():  # noqa: SIM118  (it isn't a dict)
                        name, header = rename(stored), file.get_slice(stored)
                        if name in self._places:
                            self.repeated.append(name)
                        self._places[name] = (path, stored)
                        self.shapes[name] = tuple(header.get_shape())
                        self.types[name] = header.get_dtype()
            except SafetensorError as error:
                raise Refused(
                    f"{KEY}: {path} is damaged or incomplete ({error}). Fetch it again; in a git "
                    "clone, with `git lfs pull`."
                ) from None

    def read(self, name: str) -> Tensor:
        path, stored = self._places[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored)  # type: ignore[no-any-return]

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        path, stored = self._places[name]
        with safe_open(path, "pt") as file:
            return file.get_slice(stored)[start:stop]  # type: ignore[no-any-return]


def write_file(path: Path, tensors: Mapping[str, Tensor]) -> None:
    from safetensors.torch import save_file

    path.touch()
    mode = path.stat().st_mode  # safetensors would leave it readable by its owner alone.
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"Can't write {path}: {error}") from None
    path.chmod(mode)


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """One file, or several and their index."""
    import torch

    groups: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = held = 0

    def flush() -> None:
        write_file(folder / f"part-{len(groups)}", pending)
        groups.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and held + tensor.nbytes > FILE_BYTES:
            flush()
            held = 0
        pending[name] = tensor.clone(memory_format=torch.contiguous_format)
        total, held = total + tensor.nbytes, held + tensor.nbytes
    flush()
    if len(groups) == 1:
        (folder / "part-0").rename(folder / WEIGHTS)
        return
    places: dict[str, str] = {}
    for index, names in enumerate(groups):
        file = f"model-{index + 1:05d}-of-{len(groups):05d}.safetensors"
        (folder / f"part-{index}").rename(folder / file)
        places |= dict.fromkeys(names, file)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
