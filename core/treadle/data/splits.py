"""Assigns documents to splits by a hash of their content."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import AfterValidator
from xxhash import xxh3_64_intdigest

from treadle.contracts.dataset import Split
from treadle.data.parts import Content, Part

SPLITS: tuple[Split, ...] = ("train", "validation", "test")

_ENOUGH_HELD = 20
_SHORTEST_TO_CUT = 1000


def _valid(ratios: tuple[float, ...]) -> tuple[float, ...]:
    if len(ratios) not in (2, 3):
        raise ValueError("give two or three numbers, for train, validation and test, as in 90,5,5")
    if not all(math.isfinite(ratio) and ratio >= 0 for ratio in ratios) or not any(ratios):
        raise ValueError("the shares can't be negative or all zero; try 90,5,5")
    return ratios


Ratios: TypeAlias = Annotated[tuple[float, ...], AfterValidator(_valid)]
"""The shares of train, validation and optionally test, on any scale."""


@dataclass(frozen=True)
class Splitter:
    """Hashes below `validation` are validation, those from `test` up are test, the rest train.

    So a held-out split keeps its documents when it is enlarged, or when the other one is changed.
    """

    FEW_DOCUMENTS: ClassVar[int] = _ENOUGH_HELD * 100

    validation: int = 0
    test: int = 2**64
    held: frozenset[int] = frozenset()
    """The hashes of further validation documents."""
    cut: bool = False
    """Whether the corpus is one document, whose end is held out."""

    @staticmethod
    def of(ratios: Sequence[float]) -> Splitter:
        shares = [Fraction(str(ratio)) for ratio in (*ratios, 0)[:3]]
        validation, test = (int(share / sum(shares) * 2**64) for share in shares[1:])
        return Splitter(validation, 2**64 - test if shares[0] else validation)

    @staticmethod
    def default(sizes: Mapping[int, int] | None) -> Splitter:
        """1% for validation, or more of `FEW_DOCUMENTS` or fewer, given as lengths by hash."""
        if not sizes:
            return Splitter.of((99, 1))
        if len(sizes) == 1:
            return Splitter(cut=sum(sizes.values()) >= _SHORTEST_TO_CUT)
        wanted = min(max(len(sizes) // 10, 1), _ENOUGH_HELD)
        room = sum(sizes.values()) / 4
        held: list[int] = []
        for hashed, size in sorted(sizes.items()):
            if len(held) < wanted and size <= room:
                held.append(hashed)
                room -= size
        return Splitter(held=frozenset(held or [min(sorted(sizes), key=sizes.__getitem__)]))

    def shares(self) -> tuple[float, float]:
        """The expected shares of train and of validation in a large corpus."""
        return (self.test - self.validation) / 2**64, self.validation / 2**64

    def key(self) -> list[Any]:
        return [self.validation, self.test, sorted(self.held), self.cut]

    def split_of(self, hashed: int) -> Split:
        """The split of the document with this 64-bit hash."""
        if hashed < self.validation or hashed in self.held:
            return "validation"
        return "train" if hashed < self.test else "test"

    def assign(self, text: str, raw: bytes, fixed: Split | None) -> list[tuple[Split, str, int]]:
        """Where a document goes, as its split, text and hash."""
        hashed = xxh3_64_intdigest(raw)
        if fixed or not self.cut:
            return [(fixed or self.split_of(hashed), text, hashed)]
        latest = len(text) * 19 // 20
        end = text.rfind("\n", len(text) * 9 // 10, latest) + 1 or latest
        return [("train", text[:end], hashed), ("validation", text[end:], hashed)]


def place(content: Content, splitter: Splitter, part: Part) -> list[tuple[Split, str, int]]:
    """As `Splitter.assign`, but a record is never cut."""
    if content.record is None:
        return splitter.assign(content.text, content.raw, part.split)
    hashed = content.hash()
    return [(part.split or splitter.split_of(hashed), content.text, hashed)]
