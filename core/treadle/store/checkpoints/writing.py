"""Saves a checkpoint in the background: copy to the host, write, and commit with one rename."""

import errno
import json
import os
import shutil
import struct
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from treadle.files import sync_folder
from treadle.nn import Shard
from treadle.store.checkpoints.catalog import (
    WHOLE,
    Checkpoints,
    SavedCheckpoint,
    folder_name,
    write_manifest,
)
from treadle.store.checkpoints.state import TYPE_NAMES
from treadle.store.lease import Lease

_ALIGNMENT = 64
_BLOCK = 1 << 26
_FILE_BYTES = 1 << 31
"""A rank starts a new file about this often, so that threads can write and verify side by side."""
_WRITERS = 8

Files = dict[str, dict[str, Any]]


class CheckpointWriter:
    """One rank's part in saving, one checkpoint at a time."""

    def __init__(self, folder: Path, rank: int, lease: Lease, device: torch.device) -> None:
        self._folder, self._rank, self._lease, self._device = folder, rank, lease, device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._staging: Future[Tensor] | None = None
        self._staging_size = 0

    def reserve(self, size: int) -> None:
        """Get host memory ready in the background. Pinning it takes longer than copying to it."""
        if size > self._staging_size:
            self._staging = self._thread.submit(self._allocate, size, self._staging)
            self._staging_size = size

    def start(
        self, step: int, model: Mapping[str, Shard], state: Mapping[str, Shard], skeleton: Any
    ) -> Future[Files]:
        """Return once the tensors are copied, with the future sizes and hashes of the files."""
        self.reserve(staged_size([*model.values(), *state.values()]))
        staging = self._staging.result() if self._staging else torch.empty(0, dtype=torch.uint8)
        copies: dict[str, dict[str, Shard]] = {}
        used = 0
        for kind, shards in (("model", model), ("state", state)):
            for key, shard in shards.items():
                if shard.owner:
                    source = shard.local.detach()
                    room = staging[used : used + source.nbytes].view(source.dtype)
                    copy = room.view(source.shape).copy_(source, non_blocking=True)
                    part = f"-{used // _FILE_BYTES}" if used >= _FILE_BYTES else ""
                    name = f"{kind}-{self._rank:05d}{part}.safetensors"
                    copies.setdefault(name, {})[key] = shard.like(copy)
                    used += staged_size([shard])
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return self._thread.submit(self._write, step, copies, json.dumps(skeleton))

    def commit(self, step: int, facts: Mapping[str, Any], files: Files) -> None:
        """On one rank, when all have written."""
        self._lease.check()
        unfinished, final = self._unfinished(step), self._folder / folder_name(step)
        if absent := files.keys() - {file.name for file in unfinished.iterdir()}:
            reason = f"rank 0 can't see {min(absent)}, so the nodes don't share the run folder"
            raise OSError(errno.ENOENT, reason)
        write_manifest(unfinished, {"format": WHOLE, "step": step, **facts, "files": files})
        sync_folder(unfinished)
        if final.exists():  # Saved before this step's validation, which has now been done.
            SavedCheckpoint(final, step).delete(later=True)
        unfinished.rename(final)
        sync_folder(self._folder)
        sync_folder(self._folder.parent)

    def sweep(self) -> None:
        """Free the space of deleted checkpoints in the background, before the next is written."""
        self._thread.submit(Checkpoints(self._folder).sweep)

    def close(self) -> None:
        self._thread.shutdown()

    def discard(self, step: int) -> None:
        shutil.rmtree(self._unfinished(step), ignore_errors=True)

    def _unfinished(self, step: int) -> Path:
        return self._folder / f".unfinished-{folder_name(step)}-{self._lease.number}"

    def _allocate(self, size: int, old: Future[Tensor] | None) -> Tensor:
        if self._device.type != "cuda":
            return torch.empty(size, dtype=torch.uint8)
        # torch's own pinned allocator would round the size up to a power of two.
        torch.cuda.set_device(self._device)
        runtime = torch.cuda.cudart()
        if old is not None:
            runtime.cudaHostUnregister(old.result().data_ptr())
        memory = torch.zeros(size, dtype=torch.uint8)
        torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), size, 0))
        return memory

    def _write(self, step: int, copies: Mapping[str, Mapping[str, Shard]], skeleton: str) -> Files:
        self._lease.check()
        folder = self._unfinished(step)
        folder.mkdir(parents=True, exist_ok=True)
        contents = {name: _safetensors(shards) for name, shards in copies.items()}
        if self._rank == 0:
            contents["state.json"] = [skeleton.encode()]
        with ThreadPoolExecutor(_WRITERS) as threads:
            files = threads.map(self._write_file, map(folder.joinpath, contents), contents.values())
            return dict(zip(contents, files, strict=True))

    def _write_file(self, path: Path, parts: Iterable[bytes | memoryview]) -> dict[str, Any]:
        digest = xxhash.xxh3_128()
        with path.open("wb") as file:
            for part in parts:
                self._lease.check()
                file.write(part)
                digest.update(part)
                if sys.platform == "linux" and len(part) >= 1 << 20:
                    # The disk starts at once, and the page cache keeps the tokens instead of this.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.flush()
            os.fsync(file.fileno())
            return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def staged_size(shards: Iterable[Shard]) -> int:
    return sum(-(-s.local.nbytes // _ALIGNMENT) * _ALIGNMENT for s in shards if s.owner)


def _safetensors(shards: Mapping[str, Shard]) -> Iterable[bytes | memoryview]:
    """A safetensors file, in parts that are hashed as they are written and never copied."""
    ordered = sorted(shards.items(), key=lambda item: -item[1].local.element_size())
    places, header, end = {}, {}, 0
    for key, shard in ordered:
        size, dtype = list(shard.local.shape), shard.local.dtype
        start, end = end, end + shard.local.nbytes
        header[key] = {"dtype": TYPE_NAMES[dtype], "shape": size, "data_offsets": [start, end]}
        name = str(dtype).removeprefix("torch.")
        places[key] = {"shape": shard.shape, "offset": shard.offset, "size": size, "dtype": name}
    text = json.dumps({"__metadata__": {"format": "pt", "places": json.dumps(places)}, **header})
    text += " " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text.encode()
    for _, shard in ordered:
        if shard.local.numel():
            data = shard.local.reshape(-1).view(torch.uint8).numpy().data
            yield from (data[first : first + _BLOCK] for first in range(0, len(data), _BLOCK))
