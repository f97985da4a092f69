"""Carries the rows of an embedding or a head over to another tokenizer, token by token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle import Codec

if TYPE_CHECKING:
    from torch import Tensor

_ROLES = ("start", "end", "pad", "mask", "cls", "sep")


@dataclass(frozen=True)
class RowMap:
    sources: list[list[int]]
    """For each new id, the old rows whose mean it starts at. With none, that is all of them."""
    old_size: int
    kept: int
    moved: int
    dropped: int

    @classmethod
    def by_id(cls, size: int) -> RowMap:
        return cls([[index] for index in range(size)], size, kept=size, moved=0, dropped=0)

    @classmethod
    def by_token(cls, old: Codec, new: Codec, rows: int | None = None) -> RowMap:
        """Tokens of `old` beyond the `rows` that the weights have count as new."""
        size = min(old.size, rows or old.size)
        old_tokens, new_tokens = (old.vocabulary() or ())[:size], new.vocabulary()
        old_ids = {token: index for index, token in enumerate(old_tokens) if token}
        roles = {getattr(new.special, role): getattr(old.special, role) for role in _ROLES}
        sources: list[list[int]] = []
        kept = moved = 0
        for index in range(new.size):
            token = new_tokens[index] if new_tokens else None
            if index < len(old_tokens) and old_tokens[index] == token:
                sources.append([index])
                kept += 1
            elif token in old_ids:
                sources.append([old_ids[token]])
                moved += 1
            elif roles.get(index) is not None:
                sources.append([roles[index]])
            else:
                sources.append(old.pieces(token) if token else old.encode(new.decode([index])))
        if size < old.size:
            sources = [[row for row in source if row < size] for source in sources]
        return cls(sources, size, kept, moved, dropped=size - kept - moved)

    @property
    def is_identity(self) -> bool:
        return self.kept == len(self.sources) == self.old_size

    @property
    def shared(self) -> float:
        """The share of the smaller vocabulary that is a single token in both."""
        singles = {rows[0] for rows in self.sources if len(rows) == 1}
        return len(singles) / min(self.old_size, len(self.sources))

    def __str__(self) -> str:
        added = len(self.sources) - self.kept - self.moved
        return (
            f"{self.kept:,} tokens kept, {self.moved:,} moved, {added:,} added (each at the mean "
            f"of its pieces) and {self.dropped:,} dropped"
        )

    def apply(self, old: Tensor, rows: int) -> Tensor:
        """A matrix or bias of `rows` rows, of which those beyond the vocabulary are zero."""
        import torch

        if self.is_identity and len(old) == rows == self.old_size:
            return old
        new = torch.zeros(rows, *old.shape[1:])
        if self.is_identity:
            new[: self.old_size] = old[: self.old_size]
            return new
        firsts = torch.tensor([(source or [0])[0] for source in self.sources])
        new[: len(firsts)] = old[firsts]
        average = None
        for index, source in enumerate(self.sources):
            if len(source) > 1:
                new[index] = old[source].float().mean(0)
            elif not source:
                average = old[: self.old_size].float().mean(0) if average is None else average
                new[index] = average
        return new
