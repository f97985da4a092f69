"""Token stores: zarr (version 3) groups of uncompressed chunks, read by memory-mapping.

The zarr library is not used here: its reads are dozens of times slower than a memory map, and it
reads a missing chunk as zeros. The tests open these stores with it.
"""

import json
import mmap
import os
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.dataset import StoreInfo
from treadle.contracts.tokenizer import Codec
from treadle.data.cache import read_json
from treadle.errors import Refused

FORMAT = 1
CHUNK_ITEMS = 2**24


class _ArrayWriter:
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

    def finish(self) -> None:
        """Cut what was written into chunks. Equal ones need next to no padding."""
        chunks = -(-self.length // CHUNK_ITEMS)
        items = -(-self.length // chunks)
        size = items * self._dtype.itemsize
        with self._first.open("r+b") as whole:
            whole.seek(size)
            for number in range(1, chunks):
                with self._first.with_name(str(number)).open("wb") as chunk:
                    chunk.write(whole.read(size).ljust(size, b"\0"))
                    chunk.flush()
                    os.fsync(chunk.fileno())
            whole.truncate(size)
            os.fsync(whole.fileno())  # After a power cut, unwritten blocks would read as id 0.
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [self.length],
            "data_type": self._dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [items]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": 0,
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        }
        (self._folder / "zarr.json").write_text(json.dumps(metadata))


class StoreWriter:
    """Writes one store, of at least one document."""

    def __init__(self, folder: Path, codec: Codec) -> None:
        self._folder = folder
        self._codec = codec
        self._tokens = _ArrayWriter(
            folder / "tokens", "uint16" if codec.size <= 2**16 else "uint32"
        )
        self._offsets = _ArrayWriter(folder / "offsets", "int64")
        self._offsets.append(np.zeros(1, dtype=np.int64))
        self._extras: dict[str, _ArrayWriter] = {}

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
                self._extras[name] = _ArrayWriter(self._folder / name, values.dtype.name)
            self._extras[name].append(values)

    def finish(self, tokenizer: str) -> tuple[int, int]:
        """Complete the store, and return its numbers of documents and tokens."""
        for array in (self._tokens, self._offsets, *self._extras.values()):
            array.finish()
        attributes: dict[str, Any] = {
            "format": FORMAT,
            "tokenizer": tokenizer,
            "vocab_size": self._codec.size,
            "start": self._codec.special.start,
            "end": self._codec.special.end,
        }
        if self._extras:
            attributes["extras"] = list(self._extras)
        group = {"zarr_format": 3, "node_type": "group", "attributes": {"treadle": attributes}}
        (self._folder / "zarr.json").write_text(json.dumps(group))
        return self._offsets.length - 1, self._tokens.length


def _damaged(store: Path, fault: str) -> Refused:
    return Refused(
        f"The token store {store} is damaged: {fault}. Delete the folder {store.parent} and run "
        "the command again: only that piece will be prepared anew."
    )


class _Array:
    def __init__(self, store: Path, name: str, length: int) -> None:
        self._store = store
        self._name = name
        metadata = read_json(store / name / "zarr.json")
        if metadata is None or metadata.get("shape") != [length]:
            raise _damaged(store, f"{name}/zarr.json doesn't describe {length:,} items")
        self.length = length
        self.dtype = np.dtype(metadata["data_type"]).newbyteorder("<")
        self.items: int = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]
        self.chunks = -(-length // self.items)

    def open_chunk(self, number: int) -> int:
        """A descriptor of the chunk, which the caller closes."""
        name = f"{self._name}/c/{number}"
        try:
            descriptor = os.open(f"{self._store}/{name}", os.O_RDONLY)
        except FileNotFoundError:
            raise _damaged(self._store, f"the chunk {name} is missing") from None
        size, expected = os.lseek(descriptor, 0, os.SEEK_END), self.items * self.dtype.itemsize
        if size != expected:
            os.close(descriptor)
            raise _damaged(self._store, f"the chunk {name} has {size:,} bytes, not {expected:,}")
        return descriptor

    def slice(self, start: int, stop: int) -> NDArray[np.integer[Any]]:
        number, first = divmod(start, self.items)
        values = _mapped(self, number)[first : first + stop - start]
        if len(values) == stop - start:
            return values
        return np.concatenate([values, self.slice(start + len(values), stop)])

    def rank(self, value: int) -> int:
        """How many items of this ascending array are below `value`."""
        low, high = 0, self.chunks - 1
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if _mapped(self, middle)[0] < value else (low, middle - 1)
        return low * self.items + int(_mapped(self, low).searchsorted(value))


@lru_cache(maxsize=128)  # Each map holds a file descriptor, of which a process may have only 256.
def _mapped(array: _Array, number: int) -> NDArray[np.integer[Any]]:
    descriptor = array.open_chunk(number)
    try:
        memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    finally:
        os.close(descriptor)
    memory.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch far more than one window.
    return np.frombuffer(memory, array.dtype, min(array.items, array.length - number * array.items))


class Store:
    """A `TokenStream` on disk. No file is touched until it is read."""

    def __init__(self, info: StoreInfo, tokenizer: str) -> None:
        self._info = info
        self._tokenizer = tokenizer

    def __len__(self) -> int:
        return self._info.tokens

    def read(self, start: int, stop: int) -> tuple[NDArray[np.integer[Any]], NDArray[np.int64]]:
        tokens, offsets = self._arrays["tokens"], self._arrays["offsets"]
        starts = offsets.slice(offsets.rank(start), offsets.rank(stop))
        return tokens.slice(start, stop), np.subtract(starts, start, dtype=np.int64)

    def lengths(self) -> NDArray[np.int64]:
        """How many tokens each document has."""
        offsets = self._arrays["offsets"]
        return np.diff(offsets.slice(0, offsets.length)).astype(np.int64)

    def document(self, index: int) -> dict[str, NDArray[Any]]:
        """One document's tokens, and its extra arrays."""
        arrays = dict(self._arrays)
        start, stop = arrays.pop("offsets").slice(index, index + 2).tolist()
        return {name: array.slice(start, stop) for name, array in arrays.items()}

    def verify(self) -> None:
        """Refuse unless every chunk is there at its full size."""
        for array in self._arrays.values():
            for number in range(array.chunks):
                os.close(array.open_chunk(number))

    @cached_property
    def _arrays(self) -> dict[str, _Array]:
        path = Path(self._info.path)
        if not path.is_dir() and not path.parent.is_dir():
            raise Refused(
                f"The token store {path} is missing. Run the command again to prepare it, and see "
                "that run.cache is a folder that every machine shares."
            )
        attributes = (read_json(path / "zarr.json") or {}).get("attributes", {}).get("treadle")
        if attributes is None:
            raise _damaged(path, "its zarr.json is missing or unreadable")
        if attributes["format"] > FORMAT:
            raise Refused(
                f"The token store {path} has format {attributes['format']}, and this version of "
                f"Treadle reads up to {FORMAT}. Upgrade Treadle."
            )
        if attributes["tokenizer"] != self._tokenizer:
            raise _damaged(path, "it was made with another tokenizer")
        lengths = dict.fromkeys(("tokens", *attributes.get("extras", ())), self._info.tokens)
        lengths["offsets"] = self._info.documents + 1
        return {name: _Array(path, name, length) for name, length in lengths.items()}
