"""A micro-batch of examples, as tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.contracts.objective import Example


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Tensors are (sequences, tokens) unless noted, and mean what they do in `Example`.

    Under context parallelism a rank has only its part of each sequence, except in `segments`.
    """

    tokens: Tensor
    positions: Tensor
    targets: Tensor
    weights: Tensor
    real: Tensor
    """(sequences,): 1, or 0 for a sequence that only pads the batch."""
    segments: Tensor | None = None
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    frozen: Mapping[str, Any] = field(default_factory=dict)
    """What `Objective.read_frozen` gave on this rank, by model."""
    target_scale: float = 1.0
    """One over the step's total of target weights."""
    sequence_scale: float = 1.0
    """One over the step's number of sequences."""
    seq_len: int | None = None
    """The length of the examples, even where a rank has only a part of each."""
    most_targets: int | None = None
    """How many weights of the examples weren't 0, which the host knows without asking the GPU."""

    @classmethod
    def of(cls, examples: Sequence[Example], real: int | None = None) -> Batch:
        """Stack examples, of which those after the first `real` count for nothing."""

        def stack(arrays: Sequence[Any], dtype: Any = None) -> Tensor:
            return torch.from_numpy(np.array(arrays, dtype=dtype))

        first, counted = examples[0], np.arange(len(examples[0].tokens))
        is_real = (torch.arange(len(examples)) < (len(examples) if real is None else real)).float()
        positions = [counted if e.positions is None else e.positions for e in examples]
        masked = any(e.segments is not None for e in examples)
        segments = [0 * counted if e.segments is None else e.segments for e in examples]
        return cls(
            tokens=stack([e.tokens for e in examples], np.int64),
            positions=stack(positions, np.int64),
            targets=stack([e.targets for e in examples], np.int64),
            weights=stack(
                [e.weights * w for e, w in zip(examples, is_real.tolist(), strict=True)], np.float32
            ),
            real=is_real,
            segments=stack(segments, np.int32) if masked else None,
            extras={name: stack([e.extras[name] for e in examples]) for name in first.extras},
            seq_len=len(first.tokens),
            most_targets=sum(int(np.count_nonzero(e.weights)) for e in examples[:real]),
        )

    @classmethod
    def of_tokens(cls, tokens: Tensor, start: int = 0) -> Batch:
        """A batch without targets, whose first token is at position `start`."""
        positions = torch.arange(start, start + tokens.shape[1], device=tokens.device)
        return cls(
            tokens=tokens,
            positions=positions.expand_as(tokens).contiguous(),
            targets=torch.zeros_like(tokens),
            weights=torch.zeros_like(tokens, dtype=torch.float32),
            real=torch.ones(len(tokens), device=tokens.device),
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """The same with `change` applied to each tensor."""
        changed = {k: change(v) for k, v in vars(self).items() if isinstance(v, Tensor)}
        extras = {name: change(tensor) for name, tensor in self.extras.items()}
        return self.replace(**changed, extras=extras)

    def replace(self, **changes: Any) -> Batch:
        return dataclasses.replace(self, **changes)
