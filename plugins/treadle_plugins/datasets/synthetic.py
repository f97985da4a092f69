"""Made-up tokens, computed from their position."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from treadle import Codec, Dataset, FitSample, Prepared, Samples, Split, Window, Workspace
from treadle.data import SPLITS, Packed, digest

_PHRASE_LENGTH = 8


@dataclass(kw_only=True)
class Synthetic(Dataset):
    """Documents made of recurring phrases of random ids, for tests and benchmarks.

    There are no files and nothing to prepare, at any size. A model can learn the phrases.
    """

    tokens: Annotated[int, Field(ge=1, le=10**18)] = 100_000_000
    """The size of the training split."""
    held_out_tokens: Annotated[int, Field(ge=0, le=10**18)] = 32_768
    """The size of the validation split, and of the test split."""
    document_tokens: Annotated[int, Field(ge=_PHRASE_LENGTH)] = 256
    """The mean length of a document."""
    phrases: Annotated[int, Field(ge=1, le=2**20)] = 64
    """How many different phrases there are. More take longer to learn."""
    seed: int = 0
    """Chooses the phrases and their order."""

    def prepare(self, codec: Codec, workspace: Workspace) -> Prepared:
        sizes = (self.tokens, self.held_out_tokens, self.document_tokens, self.phrases)
        return Prepared(fingerprint=digest("synthetic", sizes, self.seed, codec.fingerprint()))

    def open(
        self, prepared: Prepared, codec: Codec, split: Split, window: Window, seed: int
    ) -> Samples:
        return Packed(_Phrases(self, codec, split), codec, window, seed)

    def estimate(self, bytes_per_token: float) -> Mapping[str, tuple[float, float, float]]:
        return {"data": (1.0, self.tokens, self.held_out_tokens)}

    def fit_sample(self, workspace: Workspace, max_bytes: int) -> FitSample:
        """Made-up words, so that a tokenizer that fits has something to learn."""

        def documents() -> list[str]:
            chance = random.Random(self.seed).random
            syllables = [first + second for first in "bdfghklmnprstvz" for second in "aeiou"]

            def word() -> str:
                count = 1 + int(chance() * 4)
                return "".join(syllables[int(chance() ** 2 * len(syllables))] for _ in range(count))

            count = min(max_bytes // 1200 + 1, 200)
            return [" ".join(word() for _ in range(200)) for _ in range(count)]

        return FitSample(digest("synthetic", self.seed, max_bytes), documents)


def _noise(positions: NDArray[np.integer[Any]], *name: object) -> NDArray[np.uint64]:
    """SplitMix64 at the given positions of the sequence with this name."""
    values = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    values += np.uint64(int(digest(*name)[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values


class _Phrases:
    """A stream of slots that hold one phrase each. A document may end with any slot."""

    def __init__(self, settings: Synthetic, codec: Codec, split: Split) -> None:
        self._settings = settings
        self._special = codec.special
        self._split = SPLITS.index(split)
        roles = [codec.special.start, codec.special.end, codec.special.pad, codec.special.mask]
        reserved = [*codec.special.all, *(role for role in roles if role is not None)]
        ordinary = np.delete(np.arange(codec.size), reserved)
        choices = _noise(np.arange(settings.phrases * _PHRASE_LENGTH), settings.seed, "phrases")
        self._table = ordinary[choices % len(ordinary)].reshape(-1, _PHRASE_LENGTH)

    def __len__(self) -> int:
        return self._settings.held_out_tokens if self._split else self._settings.tokens

    def read(self, start: int, stop: int) -> tuple[NDArray[np.integer[Any]], NDArray[np.int64]]:
        first, skip = divmod(start, _PHRASE_LENGTH)
        slots = np.arange(first, -(-stop // _PHRASE_LENGTH) + 1)  # One more, to see the last end.
        noise = _noise(slots, self._settings.seed, self._split)
        rows = self._table[noise % len(self._table)]
        chance = _PHRASE_LENGTH / self._settings.document_tokens
        begins = (noise >> np.uint64(32) < chance * 2**32) | (slots == 0)
        if self._special.start is not None:
            rows[begins, 0] = self._special.start
        if self._special.end is not None:
            rows[:-1][begins[1:], -1] = self._special.end
        starts = slots[begins] * _PHRASE_LENGTH - start
        inside = starts[(starts >= 0) & (starts < stop - start)]
        return rows.reshape(-1)[skip : skip + stop - start], inside
