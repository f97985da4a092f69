"""Muon for the blocks' matrices, and AdamW for the rest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from treadle import Updater
from treadle_plugins.optimizers.adamw import AdamW, Beta

if TYPE_CHECKING:
    from treadle.nn import Network, Shard


@dataclass(kw_only=True)
class Muon(AdamW):
    """Orthogonalises the momentum of each matrix in the blocks. AdamW updates everything else.

    Each part of a fused projection, and of each expert, is a matrix of its own. Updates are scaled
    to the size of AdamW's, so one `lr` and one `weight_decay` serve both; `betas` and `eps` are
    AdamW's.
    """

    lr: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 2e-3
    """The peak learning rate."""
    momentum: Beta = 0.95
    """How much of the matrices' momentum each step keeps."""
    iterations: Annotated[int, Field(ge=1)] = 5
    """Newton-Schulz iterations."""

    def build(self, parameters: Mapping[str, Shard], network: Network, seed: int) -> Updater:
        from treadle_plugins.optimizers.muon_updater import MuonUpdater, hidden_matrices

        matrices = {n: f for n, f in hidden_matrices(network).items() if n in parameters}
        rest = {name: shard for name, shard in parameters.items() if name not in matrices}
        return MuonUpdater(self, parameters, matrices, super().build(rest, network, seed))
