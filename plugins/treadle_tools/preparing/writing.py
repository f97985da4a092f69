"""Writes token stores, which `treadle.data.store` reads."""

import json
import os
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.tokenizer import Codec
from treadle.data.arrays import page_checksums
from treadle.data.cache import digest, lock_for, remembered
from treadle.data.store import FORMAT
from treadle.errors import Refused

CHUNK_ITEMS = 2**24
_BLOCK = 2**20  # A whole number of pages.


def zarr_templates(cache: Path) -> dict[str, Any]:
    """zarr's metadata for a `group` and for our kind of `array`, which writers fill in.

    Importing zarr takes as long as encoding 20 MB, so one process asks it, once for each cache.
    """

    def create() -> dict[str, Any]:
        import zarr

        group = zarr.create_group({})
        array = group.create_array("a", shape=(1,), dtype="int64", compressors=None, fill_value=0)
        return {"group": group.metadata.to_dict(), "array": array.metadata.to_dict()}

    with lock_for(cache / "facts" / "zarr"):
        return remembered(cache, digest("zarr", version("zarr")), create)


class StoreWriter:
    """Writes one store, of at least one document."""

    def __init__(self, folder: Path, codec: Codec) -> None:
        self._folder = folder
        self._codec = codec
        self._tokens = ArrayWriter(folder / "tokens", "uint16" if codec.size <= 2**16 else "uint32")
        self._offsets = ArrayWriter(folder / "offsets", "int64")
        self._offsets.append(np.zeros(1, dtype=np.int64))
        self._extras: dict[str, ArrayWriter] = {}

    def append(
        self, tokens: NDArray[np.uint32], lengths: NDArray[np.int64], /, **extras: NDArray[Any]
    ) -> None:
        """Add framed documents, with any other arrays that have an entry for each token."""
        if (largest := int(tokens.max())) >= self._codec.size:
            raise Refused(
                f"tokenizer: {type(self._codec).__name__} gave the id {largest}, but its size is "
                f"{self._codec.size}. Every id must be below the size."
            )
        self._offsets.append(self._tokens.length + np.cumsum(lengths))
        self._tokens.append(tokens)
        for name, values in extras.items():
            if name not in self._extras:
                self._extras[name] = ArrayWriter(self._folder / name, values.dtype.name)
            self._extras[name].append(values)

    def finish(self, tokenizer: str, templates: dict[str, Any]) -> tuple[int, int]:
        """Complete the store, and return its numbers of documents and tokens."""
        for array in (self._tokens, self._offsets, *self._extras.values()):
            array.finish(templates["array"])
        attributes: dict[str, Any] = {
            "format": FORMAT,
            "tokenizer": tokenizer,
            "vocab_size": self._codec.size,
            "start": self._codec.special.start,
            "end": self._codec.special.end,
            "checksums": True,
        }
        if self._extras:
            attributes["extras"] = list(self._extras)
        group = templates["group"] | {"attributes": {"treadle": attributes}}
        (self._folder / "zarr.json").write_text(json.dumps(group))
        return self._offsets.length - 1, self._tokens.length


class ArrayWriter:
    def __init__(self, folder: Path, dtype: str) -> None:
        (folder / "c").mkdir(parents=True)
        self._folder = folder
        self._first = folder / "c" / "0"
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self.length = 0

    def append(self, values: NDArray[np.integer[Any]]) -> None:
        with self._first.open("ab") as file:
            file.write(values.astype(self._dtype, copy=False).data)
        self.length += len(values)

    def finish(self, template: dict[str, Any]) -> None:
        """Cut what was written into chunks. Equal ones need next to no padding."""
        chunks = -(-self.length // CHUNK_ITEMS)
        items = -(-self.length // chunks)
        size = items * self._dtype.itemsize
        with self._first.open("r+b") as whole:
            sums = [page_checksums(memoryview(block)) for block in _blocks(whole, size)]
            for number in range(1, chunks):
                with self._first.with_name(str(number)).open("wb") as chunk:
                    for block in _blocks(whole, size):
                        sums.append(page_checksums(memoryview(block)))
                        chunk.write(block)
                    chunk.flush()
                    os.fsync(chunk.fileno())
            whole.truncate(size)
            os.fsync(whole.fileno())  # After a power cut, unwritten blocks would read as id 0.
        grid = template["chunk_grid"] | {"configuration": {"chunk_shape": [items]}}
        filled = {"shape": [self.length], "data_type": self._dtype.name, "chunk_grid": grid}
        metadata = template | filled
        (self._folder / "zarr.json").write_text(json.dumps(metadata))
        (self._folder / "checksums").write_bytes(b"".join(sums))


def _blocks(file: IO[bytes], size: int) -> Iterator[bytes]:
    """The next `size` bytes, padded with zeros past the end, without holding them all."""
    for start in range(0, size, _BLOCK):
        length = min(_BLOCK, size - start)
        yield file.read(length).ljust(length, b"\0")
