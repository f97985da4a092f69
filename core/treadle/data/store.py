"""Token stores: zarr (version 3) groups that hold the tokens, and where each document begins."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.dataset import StoreInfo
from treadle.data.arrays import Array, damaged
from treadle.data.cache import read_json
from treadle.errors import Refused

FORMAT = 1


class Store:
    """A `TokenStream` on disk. No file is touched until it is read."""

    def __init__(self, info: StoreInfo, tokenizer: str) -> None:
        self._info = info
        self._tokenizer = tokenizer

    def __len__(self) -> int:
        return self._info.tokens

    def read(self, start: int, stop: int) -> tuple[NDArray[np.integer[Any]], NDArray[np.int64]]:
        tokens, offsets = self._arrays["tokens"], self._arrays["offsets"]
        starts = offsets.between(start, stop)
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
        """Refuse if the store is damaged, as far as that shows without reading all of it."""
        for array in self._arrays.values():
            array.verify()

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        path = Path(self._info.path)
        if not path.is_dir() and not path.parent.is_dir():
            raise Refused(
                f"The token store {path} is missing. Run the command again to prepare it, and see "
                "that run.cache is a folder that every machine shares."
            )
        attributes = (read_json(path / "zarr.json") or {}).get("attributes", {}).get("treadle")
        if attributes is None:
            raise damaged(path, "its zarr.json is missing or unreadable")
        if attributes["format"] > FORMAT:
            raise Refused(
                f"The token store {path} has format {attributes['format']}, and this version of "
                f"Treadle reads up to {FORMAT}. Upgrade Treadle."
            )
        if attributes["tokenizer"] != self._tokenizer:
            raise damaged(path, "it was made with another tokenizer")
        lengths = dict.fromkeys(("tokens", *attributes.get("extras", ())), self._info.tokens)
        lengths["offsets"] = self._info.documents + 1
        has_checksums = attributes.get("checksums", False)
        return {name: Array(path, name, length, has_checksums) for name, length in lengths.items()}
