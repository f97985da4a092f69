"""One array of a token store: zarr (version 3) with uncompressed chunks, read by memory-mapping.

zarr writes and validates the metadata, but doesn't read the chunks: it is dozens of times slower
than a memory map, and reads a missing chunk as zeros. So ranks never import it.

Beside the chunks, the file `checksums` has 4 bytes for each 4 KiB page of each chunk. A read checks
only the pages that it touches, which the system has had to fetch anyway.
"""

import contextlib
import mmap
import os
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from treadle.data.cache import read_json
from treadle.errors import Refused

_PAGE = 4096
_SUM = 4


def page_checksums(data: memoryview) -> bytes:
    pages = range(0, len(data), _PAGE)
    return b"".join([xxh3_64_digest(data[start : start + _PAGE])[:_SUM] for start in pages])


def damaged(store: Path, fault: str) -> Refused:
    return Refused(
        f"The token store {store} is damaged: {fault}. Delete the folder {store.parent} and run "
        "the command again: only that piece will be prepared anew."
    )


class _Chunk(NamedTuple):
    values: NDArray[np.integer[Any]]
    data: memoryview
    checksums: bytes | None


class Array:
    def __init__(self, store: Path, name: str, length: int, has_checksums: bool) -> None:
        self._store = store
        self._name = name
        self._has_checksums = has_checksums
        self.length = length
        metadata = read_json(store / name / "zarr.json")
        try:
            self._dtype = np.dtype(metadata["data_type"]).newbyteorder("<")
            self._items: int = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]
            self._chunks = -(-length // self._items)
            described = metadata["shape"] == [length]
        except (LookupError, TypeError, ZeroDivisionError):
            described = False
        if not described:
            raise damaged(store, f"{name}/zarr.json doesn't describe {length:,} items")

    def slice(self, start: int, stop: int) -> NDArray[np.integer[Any]]:
        number, first = divmod(start, self._items)
        chunk = _mapped(self, number)
        values = chunk.values[first : first + stop - start]
        self._check(number, chunk, first, first + len(values))
        if len(values) == stop - start:
            return values
        return np.concatenate([values, self.slice(start + len(values), stop)])

    def between(self, low: int, high: int) -> NDArray[np.integer[Any]]:
        """The items of this ascending array that are at least `low` and below `high`."""
        first, last = self._rank(low), self._rank(high)
        # A search may have crossed damage. Its result is right if the items around it are sound.
        before = min(first, last, 1)
        around = self.slice(min(first, last) - before, min(max(first, last) + 1, self.length))
        return around[before : before + last - first]

    def _rank(self, value: int) -> int:
        """How many items are below `value`."""
        low, high = 0, self._chunks - 1
        while low < high:
            middle = (low + high + 1) // 2
            is_below = _mapped(self, middle).values[0] < value
            low, high = (middle, high) if is_below else (low, middle - 1)
        return low * self._items + int(_mapped(self, low).values.searchsorted(value))

    def verify(self) -> None:
        """Refuse unless every chunk has its size. What was written to since is checked in full."""
        folder = self._store / self._name
        for number in range(self._chunks):
            os.close(self._open(number))
        if not self._has_checksums:
            return
        self._read_checksums(self._chunks - 1)
        sealed = (folder / "checksums").stat().st_mtime_ns
        files = [folder / "zarr.json", *(folder / "c" / str(n) for n in range(self._chunks))]
        if any(file.stat().st_mtime_ns > sealed for file in files):
            self._validate_metadata()
            for number in range(self._chunks):
                chunk = self._map(number, mmap.MADV_SEQUENTIAL)
                self._check(number, chunk, 0, self._items)
            with contextlib.suppress(OSError):  # As after a copy: once is enough.
                os.utime(folder / "checksums")

    def _validate_metadata(self) -> None:
        import zarr

        try:
            found: Any = zarr.open_array(self._store / self._name, mode="r").metadata.to_dict()
        except (ValueError, TypeError, KeyError) as error:
            raise damaged(self._store, f"zarr can't open {self._name} ({error})") from None
        codec, *others = found["codecs"]
        is_plain = not others and codec.get("configuration", {}).get("endian") != "big"
        if not is_plain or codec["name"] != "bytes":
            raise damaged(self._store, f"{self._name}/zarr.json describes other chunks")

    def _check(self, number: int, chunk: _Chunk, start: int, stop: int) -> None:
        """Refuse if the pages that hold these items of a chunk aren't as they were written."""
        if chunk.checksums is None:
            return
        width = self._dtype.itemsize
        first, last = start * width // _PAGE, -(-stop * width // _PAGE)
        expected = chunk.checksums[first * _SUM : last * _SUM]
        if page_checksums(chunk.data[first * _PAGE : last * _PAGE]) != expected:
            raise damaged(self._store, f"the chunk {self._name}/c/{number} fails its checksum")

    def _open(self, number: int) -> int:
        """A descriptor of the chunk, which the caller closes."""
        name = f"{self._name}/c/{number}"
        try:
            descriptor = os.open(f"{self._store}/{name}", os.O_RDONLY)
        except FileNotFoundError:
            raise damaged(self._store, f"the chunk {name} is missing") from None
        size, expected = os.lseek(descriptor, 0, os.SEEK_END), self._items * self._dtype.itemsize
        if size != expected:
            os.close(descriptor)
            raise damaged(self._store, f"the chunk {name} has {size:,} bytes, not {expected:,}")
        return descriptor

    def _read_checksums(self, number: int) -> bytes:
        size = -(-self._items * self._dtype.itemsize // _PAGE) * _SUM
        path = self._store / self._name / "checksums"
        with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            if len(checksums := os.pread(file.fileno(), size, number * size)) == size:
                return checksums
        raise damaged(self._store, f"{self._name}/checksums is missing or cut short")

    def _map(self, number: int, advice: int) -> _Chunk:
        descriptor = self._open(number)
        try:
            memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        finally:
            os.close(descriptor)
        memory.madvise(advice)
        count = min(self._items, self.length - number * self._items)
        checksums = self._read_checksums(number) if self._has_checksums else None
        return _Chunk(np.frombuffer(memory, self._dtype, count), memoryview(memory), checksums)


@lru_cache(maxsize=128)  # Each map holds a file descriptor, of which a process may have only 256.
def _mapped(array: Array, number: int) -> _Chunk:
    return array._map(number, mmap.MADV_RANDOM)  # Reading ahead would fetch far more than a window.
