"""Rotary positions, and the ways of stretching them over a longer context.

Pair i of a head of width d turns by  position × f[i],  where  f[i] = base^(-2i / d).  A scaling
slows the pairs by its `factor`, except for a share of each that it keeps:

    scaled f[i] = f[i] × (kept[i] + (1 - kept[i]) / factor)
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class LinearScaling:
    """All rotations are slowed alike."""

    factor: float

    def kept(self, frequencies: Tensor, base: float) -> Tensor:
        return torch.zeros_like(frequencies)


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3.1's: slow rotations are slowed by `factor`, fast ones kept, the rest blended."""

    factor: float
    low: float
    high: float
    original_length: int

    def kept(self, frequencies: Tensor, base: float) -> Tensor:
        turns = self.original_length * frequencies / (2 * math.pi)
        return ((turns - self.low) / (self.high - self.low)).clamp(0, 1)


@dataclass(frozen=True, kw_only=True)
class Yarn:
    """Pairs that turn under `low` times in the original length are slowed, and those over `high`
    times are kept. Between them the blend is linear in the pair's index."""

    factor: float
    original_length: int
    low: float = 1.0
    high: float = 32.0
    whole_pairs: bool = True
    """Whether the blend starts and ends at whole indices."""
    attention_factor: float | None = None

    @property
    def magnitude(self) -> float:
        """What queries and keys are multiplied by, so that attention stays as sharp as it was."""
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))

    def kept(self, frequencies: Tensor, base: float) -> Tensor:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_length / (2 * math.pi * turns), base)
            for turns in (self.high, self.low)
        )
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)  # The limits are transformers'.
        indices = torch.arange(pairs, device=frequencies.device, dtype=torch.float32)
        return 1 - ((indices - first) / (last - first or 0.001)).clamp(0, 1)


Scaling: TypeAlias = LinearScaling | RopeScaling | Yarn


def rotation(
    positions: Tensor, head_width: int, base: float, scaling: Scaling | None
) -> tuple[Tensor, Tensor]:
    """The cosine and the sine of each position's angles: (sequences, tokens, head width / 2)."""
    steps = torch.arange(0, head_width, 2, device=positions.device, dtype=torch.float32)
    frequencies: Tensor = 1.0 / base ** (steps / head_width)
    if scaling is not None:
        kept = scaling.kept(frequencies, base)
        frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    angles = positions[..., None].float() * frequencies
    if isinstance(scaling, Yarn):
        return angles.cos() * scaling.magnitude, angles.sin() * scaling.magnitude
    return angles.cos(), angles.sin()
