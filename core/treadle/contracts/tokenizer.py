"""The `tokenizer` slot: settings that yield a `Codec`."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.component import Component


@dataclass(frozen=True, kw_only=True)
class SpecialIds:
    """The ids with a role. A role that the tokenizer lacks is None."""

    start: int | None = None
    """Stored before each document."""
    end: int | None = None
    """Stored after each document."""
    pad: int | None = None
    mask: int | None = None
    cls: int | None = None
    sep: int | None = None
    stops: tuple[int, ...] = ()
    """Where generation stops besides at `end`, such as at the end of a chat's turn."""
    all: frozenset[int] = field(default_factory=frozenset)
    """Every id that stands for no text, with or without a role."""


class Codec(ABC):
    """A tokenizer that is ready for use."""

    size: int
    """The number of ids."""
    special: SpecialIds
    lossless: bool = True
    """Whether `decode(encode(text)) == text`. An uncased tokenizer says False."""
    notes: tuple[str, ...] = ()
    """Sentences for the user from `Tokenizer.build`, such as what fitting gained."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of `text`, unframed. The text of a special token stays text."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of all that decides the ids, the same in every process and after `save`."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write into an existing folder what `Tokenizer.load` needs."""

    def encode_batch(self, texts: Sequence[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """The ids of all `texts`, unframed and end to end, and how many each text has.

        It is called in forked processes, and may be called from several threads at once.
        """
        rows = [self.encode(text) for text in texts]
        flat = np.array([token for row in rows for token in row], dtype=np.uint32)
        return flat, np.array([len(row) for row in rows], dtype=np.int64)

    def token_bytes(self) -> NDArray[np.int64]:
        """How many bytes of UTF-8 each id stands for, for bits per byte. Special ids have 0."""
        return np.array([len(self.decode([i]).encode()) for i in range(self.size)], dtype=np.int64)

    def vocabulary(self) -> Sequence[str] | None:
        """Each id's token as the tokenizer spells it (`Ġthe`, `##ing`), or None if it has none."""
        return None

    def pieces(self, token: str) -> list[int]:
        """The ids that together stand for `token`, an entry of another codec's `vocabulary`."""
        return self.encode(token)

    def continues_word(self) -> NDArray[np.bool_]:
        """For each id, whether it belongs to the same word as the token before it."""
        return np.zeros(self.size, dtype=np.bool_)


class Tokenizer(Component, ABC):
    """Makes a `Codec`, by loading one or by fitting one to the training text."""

    fits: ClassVar[bool] = False
    """Whether `build` reads its documents. The result is then cached."""

    @abstractmethod
    def build(self, documents: Iterable[str]) -> Codec:
        """Make the codec, deterministically. This may download.

        `documents` is a bounded sample of the training split if `fits`, and otherwise empty.
        """

    @abstractmethod
    def load(self, folder: Path) -> Codec:
        """Reopen what `Codec.save` wrote, from that folder alone."""

    def estimate_size(self) -> int:
        """The likely `Codec.size`, for checks that run before fitting."""
        return 32_768 if self.fits else self.build(()).size

    def fit_bytes(self) -> int:
        """How much training text `build` should be given, if it `fits`."""
        return 32 * 2**20

    def fit_key(self) -> str:
        """All that decides the fitted codec besides the documents. It names the cache entry.

        The default covers the settings and the class's source. Override it if `build` reads files.
        """
        try:
            source = inspect.getsource(type(self))
        except (OSError, TypeError):
            source = ""
        return repr((type(self).__qualname__, sorted(vars(self).items()), source))
