"""Cuts a stream of tokens into shuffled windows, dropping none of it."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.dataset import Sample, Samples, Window
from treadle.contracts.tokenizer import Codec
from treadle.data.shuffle import Shuffle


class TokenStream(Protocol):
    """Documents end to end, with their framing."""

    def __len__(self) -> int:
        """The number of tokens."""

    def read(self, start: int, stop: int) -> tuple[NDArray[np.integer[Any]], NDArray[np.int64]]:
        """The tokens in a range, and where documents begin among them, counted from `start`."""


class Joined:
    """Several streams as one."""

    def __init__(self, streams: Sequence[TokenStream]) -> None:
        self._streams = [stream for stream in streams if len(stream)]
        self._edges = [0, *accumulate(map(len, self._streams))]

    def __len__(self) -> int:
        return self._edges[-1]

    def read(self, start: int, stop: int) -> tuple[NDArray[np.integer[Any]], NDArray[np.int64]]:
        index = bisect_right(self._edges, start) - 1
        if stop <= self._edges[index + 1]:
            return self._streams[index].read(start - self._edges[index], stop - self._edges[index])
        tokens, starts = [], []
        while (edge := self._edges[index]) < stop:
            first, last = max(start, edge), min(stop, self._edges[index + 1])
            ids, positions = self._streams[index].read(first - edge, last - edge)
            tokens.append(ids)
            starts.append(positions + (first - start))
            index += 1
        return np.concatenate(tokens), np.concatenate(starts)


class Packed(Samples):
    """Every window of a stream once an epoch, in an order that differs in each."""

    def __init__(self, stream: TokenStream, codec: Codec, window: Window, seed: int) -> None:
        self._stream = stream
        self._codec = codec
        self._window = window
        self._seed = seed
        self._stride = window.length - window.overlap
        self._tokens = len(stream)
        self._count = max(-((window.overlap - self._tokens) // self._stride), 0)
        self._order = (0, Shuffle(self._count, seed, 0))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:
        if index < 0 or not self._count:
            raise IndexError(f"there is no sample {index} in a split of {self._count}")
        epoch, place = divmod(int(index), self._count)
        cached, order = self._order
        if cached != epoch:
            order = Shuffle(self._count, self._seed, epoch)
            self._order = (epoch, order)
        start = order[place] * self._stride
        tokens, starts = self._stream.read(start, min(start + self._window.length, self._tokens))
        ids = tokens.astype(np.int64)
        size = int(self._token_bytes.take(ids[self._window.overlap :]).sum())
        return Sample(ids, starts, "data", size)

    @cached_property
    def _token_bytes(self) -> NDArray[np.int64]:
        return self._codec.token_bytes()
