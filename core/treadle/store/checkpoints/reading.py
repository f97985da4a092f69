"""Reads any box of a saved tensor from whichever ranks' files hold its parts."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from treadle.nn import Shard
from treadle.store.checkpoints import state
from treadle.store.checkpoints.catalog import Damaged, SavedCheckpoint


@dataclass(frozen=True)
class _Piece:
    file: str
    offset: Sequence[int]
    size: Sequence[int]


def read_places(checkpoint: SavedCheckpoint, names: Sequence[str]) -> dict[str, Any]:
    """For each of these files that holds tensors, where each of its pieces lies in the whole."""
    places = {}
    for name in names:
        if name.endswith(".safetensors"):
            with safe_open(checkpoint.path / name, "pt") as file:
                places[name] = json.loads(file.metadata()["places"])
    return places


class TensorFiles:
    """The safetensors files of a checkpoint whose names begin with `prefix`."""

    def __init__(self, checkpoint: SavedCheckpoint, prefix: str) -> None:
        self._path = checkpoint.path
        self._pieces: dict[str, list[_Piece]] = defaultdict(list)
        self._wholes: dict[str, tuple[Sequence[int], torch.dtype]] = {}
        names = [name for name in checkpoint.manifest["files"] if name.startswith(prefix)]
        for name in names:
            if name not in checkpoint.places:
                checkpoint.places.update(read_places(checkpoint, [name]))
            for key, place in checkpoint.places[name].items():
                self._pieces[key].append(_Piece(name, place["offset"], place["size"]))
                self._wholes[key] = (place["shape"], getattr(torch, place["dtype"]))

    def __contains__(self, key: str) -> bool:
        return key in self._wholes

    def whole(self, key: str) -> Tensor | None:
        if key not in self:
            return None
        shape = self._wholes[key][0]
        return self._box(key, [0] * len(shape), shape)

    def like(self, key: str, shard: Shard) -> Tensor:
        """The part of a saved tensor that lies where `shard` does."""
        shape = tuple(self._wholes[key][0]) if key in self else None
        if shape != shard.shape:
            raise Damaged(f"{key} is {shape or 'absent'} in {self._path}, but {shard.shape} here.")
        return self._box(key, shard.offset, shard.local.shape)

    def _box(self, key: str, offset: Sequence[int], size: Sequence[int]) -> Tensor:
        box = torch.empty(tuple(size), dtype=self._wholes[key][1])
        filled = 0
        for piece in self._pieces[key]:
            starts = [max(a, b) for a, b in zip(offset, piece.offset, strict=True)]
            sides = zip(offset, size, piece.offset, piece.size, strict=True)
            ends = [min(a + m, b + n) for a, m, b, n in sides]
            if any(start >= end for start, end in zip(starts, ends, strict=True)):
                continue
            with safe_open(self._path / piece.file, "pt") as file:
                part = file.get_tensor(key)[_slices(starts, ends, piece.offset)]
                box[_slices(starts, ends, offset)] = part
            filled += part.numel()
        if filled != math.prod(size):
            raise Damaged(f"{self._path} is damaged: part of {key} is in none of its files.")
        return box


def _slices(starts: Sequence[int], ends: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(s - o, e - o) for s, e, o in zip(starts, ends, origin, strict=True))


class SavedState:
    """A checkpoint's optimizer and callback state, cut for this rank's `shards` when asked for."""

    def __init__(self, checkpoint: SavedCheckpoint, shards: Mapping[str, Shard]) -> None:
        self.stored: dict[str, Any] = json.loads((checkpoint.path / "state.json").read_bytes())
        self._files, self._shards = TensorFiles(checkpoint, "state-"), shards

    def load(self, stored: Any) -> Any:
        """The value of a part of `self.stored`."""
        return state.restore(stored, self._whole, self._shard)

    def _whole(self, key: str) -> Tensor:
        tensor = self._files.whole(key)
        assert tensor is not None, key
        return tensor

    def _shard(self, key: str, like: str) -> Shard:
        return self._shards[like].like(self._files.like(key, self._shards[like]))
