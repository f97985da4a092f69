"""The update of `muon`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle import Update, Updater
from treadle.nn import Experts, Fused, Network, Shard

if TYPE_CHECKING:
    from treadle_plugins.optimizers.muon import Muon

_QUINTIC = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's coefficients, which take every singular value to roughly 1 in five iterations."""
_ADAMW_RMS = 0.2
_STACK_ELEMENTS = 1 << 27


def hidden_matrices(network: Network) -> dict[str, Fused]:
    """The blocks' matrices, each with how it divides into parts. Experts have a stack of them."""
    structure, found = network.structure, {}
    stacked = {p for m in network.modules() if isinstance(m, Experts) for p in m.parameters()}
    for name, tensor in network.named_parameters():
        module = name.rpartition(".")[0]
        in_block = any(name.startswith(f"{block}.") for block in structure.blocks)
        is_table = isinstance(network.get_submodule(module), torch.nn.Embedding)
        if in_block and tensor.ndim == (3 if tensor in stacked else 2) and not is_table:
            found[name] = structure.match(structure.fused, module) or Fused((tensor.shape[-2],))
    return found


def orthogonalize(matrices: Tensor, iterations: int) -> Tensor:
    """For a stack of matrices, nearly the orthogonal ones nearest to them."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-20)
    x = x.bfloat16() if x.is_cuda else x
    a, b, c = _QUINTIC
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class MuonUpdater(Updater):
    def __init__(
        self,
        settings: Muon,
        parameters: Mapping[str, Shard],
        matrices: Mapping[str, Fused],
        rest: Updater,
    ) -> None:
        self.settings, self.rest = settings, rest
        self.momenta = {
            n: parameters[n].like(torch.zeros_like(parameters[n].local)) for n in matrices
        }
        self.parameters = parameters
        own = {n: parameters[n].local.shape for n in matrices if parameters[n].local.numel()}
        pieces: list[Any] = [own]
        if dist.is_initialized() and matrices:
            pieces *= dist.get_world_size()
            dist.all_gather_object(pieces, own)
        # Whether any rank has only a part of a matrix (2 dimensions), or of an expert's (3).
        self.divided = {
            len(shape)
            for of_rank in pieces
            for name, shape in of_rank.items()
            if shape[-2:] != parameters[name].shape[-2:]
        }
        # Matrices of one shape are stacked, so that a step takes few, large matmuls. Those in
        # different stages of a pipeline are on different ranks, and so stay apart.
        alike: dict[tuple[tuple[int, ...], Fused, tuple[bool, ...]], list[str]] = defaultdict(list)
        for name, fused in matrices.items():
            holders = tuple(name in of_rank for of_rank in pieces)
            alike[parameters[name].shape, fused, holders].append(name)
        self.stacks = [
            (names[first : first + size], fused)
            for (shape, fused, _), names in alike.items()
            for size in [max(1, _STACK_ELEMENTS // math.prod(shape)) if len(shape) == 2 else 1]
            for first in range(0, len(names), size)
        ]

    def step(self, update: Update) -> None:
        beta, go = self.settings.momentum, 1 - update.skip
        shrink = 1 - go * update.lr * self.settings.weight_decay
        for names, fused in self.stacks:
            shards = [self.parameters[name] for name in names]
            gradients = torch.stack([update.gradients[name] for name in names])
            gradients = torch.where(update.skip > 0, 0.0, gradients / update.divisor)
            momenta = [self.momenta[name].local for name in names]
            torch._foreach_lerp_(momenta, list(gradients), 1 - beta)
            ahead = gradients.lerp_(torch.stack(momenta), beta)  # Nesterov's look-ahead.
            moves = self._moves(shards, ahead, fused, -update.lr * go)
            weights = [shard.local for shard in shards]
            torch._foreach_mul_(weights, shrink)
            torch._foreach_add_(weights, moves)
        self.rest.step(update)

    def _moves(
        self, shards: Sequence[Shard], pieces: Tensor, fused: Fused, rate: Tensor
    ) -> list[Tensor]:
        """This rank's piece of each move. Where ranks hold whole experts, they needn't talk."""
        if is_divided := len(shards[0].shape) in self.divided:
            pieces = torch.stack([s.like(p).gather() for s, p in zip(shards, pieces, strict=True)])
        if not pieces.numel():
            return list(pieces)
        moves = self._directions(pieces.flatten(0, -3), fused).view_as(pieces) * rate
        return [s.cut(m) if is_divided else m for s, m in zip(shards, moves, strict=True)]

    def _directions(self, wholes: Tensor, fused: Fused) -> Tensor:
        parts = []
        for part in fused.split(wholes.transpose(0, 1)):
            scale = _ADAMW_RMS * math.sqrt(max(part.shape[0], part.shape[2]))
            direction = orthogonalize(part.transpose(0, 1), self.settings.iterations)
            parts.append(direction.transpose(0, 1).float() * scale)
        return fused.join(parts).transpose(0, 1).contiguous()

    def state_dict(self) -> dict[str, Any]:
        return {"momenta": self.momenta, "rest": self.rest.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, momentum in self.momenta.items():
            momentum.local.copy_(state["momenta"][name].local)
        self.rest.load_state_dict(state["rest"])
