"""AdamW in 8 bytes a parameter instead of 18."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from treadle import Updater
from treadle_plugins.optimizers.adamw import AdamW

if TYPE_CHECKING:
    from treadle.nn import Network, Shard


@dataclass(kw_only=True)
class LeanAdamW(AdamW):
    """AdamW with weights, gradients and moments in bf16, so that an 8B model fits one 80 GB card.

    Results are rounded up or down at random, in proportion to how near they are, so that steps
    smaller than bf16's spacing still add up. Micro-batches' gradients are summed in bf16.
    """

    weight_precision: ClassVar[Literal["fp32", "bf16"]] = "bf16"
    state_bytes: ClassVar[float] = 4

    def build(self, parameters: Mapping[str, Shard], network: Network, seed: int) -> Updater:
        from treadle_plugins.optimizers.lean_updater import LeanUpdater

        return LeanUpdater(self, parameters, seed)
