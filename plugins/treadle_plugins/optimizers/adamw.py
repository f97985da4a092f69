"""AdamW on fp32 master weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TypeAlias

from pydantic import Field

from treadle import Optimizer, Updater

if TYPE_CHECKING:
    from treadle.nn import Network, Shard

NonNegative: TypeAlias = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Beta: TypeAlias = Annotated[float, Field(ge=0, lt=1)]


@dataclass(kw_only=True)
class AdamW(Optimizer):
    """AdamW on fp32 weights, in one fused pass that also clips."""

    lr: NonNegative = 3e-4
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """How much of the gradient's mean, and of its square's, each step keeps."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    """Added to the root of the mean square."""
    weight_decay: NonNegative = 0.1
    """Applies to matrices and embeddings, and not to biases or norms."""

    def decay_of(self, shard: Shard) -> float:
        return self.weight_decay if len(shard.shape) >= 2 else 0.0

    def build(self, parameters: Mapping[str, Shard], network: Network, seed: int) -> Updater:
        import torch

        from treadle_plugins.optimizers.adamw_updater import AdamWUpdater

        groups = [
            {
                "params": [s.local for s in parameters.values() if self.decay_of(s) == decay],
                "weight_decay": decay,
            }
            for decay in sorted({self.decay_of(shard) for shard in parameters.values()})
        ]
        optimizer = torch.optim.AdamW(groups, self.lr, self.betas, self.eps, fused=True)
        return AdamWUpdater(optimizer, parameters, self.lr)
