"""The module that a model builds, and what it declares about itself."""

from __future__ import annotations

import fnmatch
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar, cast

import torch
from torch import Tensor, nn

from treadle.nn.batch import Batch
from treadle.nn.experts import Balancer

T = TypeVar("T")

Style: TypeAlias = Literal["embedding", "sequence", "colwise", "rowwise"]


def padded(vocab_size: int) -> int:
    """The rows that a vocabulary gets, for fast matmuls. The extra ones never get probability."""
    return -(-vocab_size // 128) * 128


@dataclass(frozen=True)
class Fused:
    """Several matrices in one weight, such as Q, K and V.

    Its rows are `groups` equal groups, each with `sizes[i]` rows of matrix i in turn. Cutting
    between groups, as tensor parallelism does, then gives each rank its share of every matrix.
    """

    sizes: tuple[int, ...]
    groups: int = 1

    def split(self, fused: Tensor) -> list[Tensor]:
        """The matrices, or biases, in a whole fused one."""
        parts = fused.unflatten(0, (self.groups, -1)).split(list(self.sizes), dim=1)
        return [part.flatten(0, 1) for part in parts]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([p.unflatten(0, (self.groups, -1)) for p in parts], dim=1).flatten(0, 1)


@dataclass(frozen=True, kw_only=True)
class Structure:
    """What strategies, optimizers and preflight need to know. Patterns match as in a shell."""

    blocks: Sequence[str]
    """The repeated modules, which are compiled, recomputed and sharded one by one."""
    head: str
    """The `nn.Linear` from hidden states to the vocabulary. `forward` doesn't apply it."""
    causal: bool = True
    ties: Mapping[str, str] = field(default_factory=dict)
    """Parameters that are other parameters: `{"head.weight": "embedding.weight"}`."""
    fused: Mapping[str, Fused] = field(default_factory=dict)
    """By pattern, the modules whose `weight` holds several matrices, or a stack of such."""
    tp: Mapping[str, Style] = field(default_factory=dict)
    """By pattern, how tensor parallelism treats modules. Without it there is no such parallelism.

    Between these modules a rank has only its part of the sequence. `embedding` divides an
    `nn.Embedding`'s rows and starts that; `sequence` gives a module just the rank's part of its
    input; `colwise` gathers the sequence and divides an `nn.Linear`'s outputs; `rowwise` divides
    its inputs and scatters the sequence again. The head is always divided.
    """
    tp_cuts: Mapping[str, int] = field(default_factory=dict)
    """By name, further tensors that it divides, such as an adapter's, each along this dimension."""
    tp_divides: Mapping[str, int] = field(default_factory=dict)
    """What the degree of tensor parallelism must divide, by the setting to blame."""
    kv_heads: int | None = None
    """Set it to allow context parallelism, if tokens meet only inside `treadle.nn.Attention`."""
    max_positions: int | None = None
    flops_per_token: float | None = None
    """Forward and backward, for MFU. The default is 6 for each parameter."""
    metrics: Sequence[str] = ()
    """The names in `Output.losses` and `Output.metrics`, and the balancer's, for preflight."""
    head_weight: Callable[[nn.Linear], Tensor] | None = None
    """Makes the head's matrix from its layer, if that isn't simply the layer's `weight`."""
    logit_cap: float | None = None
    """If set, each logit z becomes cap × tanh(z / cap), as in Gemma 2."""
    balancer: Balancer | None = None
    """Receives `Output.counts` after each step."""

    @staticmethod
    def match(patterns: Mapping[str, T], name: str) -> T | None:
        """The entry of the first pattern that `name` matches."""
        return next((v for p, v in patterns.items() if fnmatch.fnmatchcase(name, p)), None)


@dataclass(frozen=True)
class Output:
    """Losses and metrics have one value for each sequence, so that batching doesn't affect them."""

    hidden: Tensor
    """(sequences, tokens, width), ready for the head."""
    losses: Mapping[str, Tensor] = field(default_factory=dict)
    """Their means over the step are added to its loss, and logged as `train/NAME`."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """Only logged."""
    counts: Mapping[str, Tensor] = field(default_factory=dict)
    """For the balancer: vectors that are sums over this rank's tokens, without the padding."""


class Network(nn.Module, ABC):
    """In bf16 its parameters are bf16 and there is no autocast; buffers keep their type."""

    structure: Structure

    @abstractmethod
    def forward(self, batch: Batch) -> Output: ...

    def before_head(self, hidden: Tensor) -> Tensor:
        """Layers that act on each token alone, and are needed only where there is a target."""
        return hidden

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Fill one whole parameter or buffer, on the CPU, using only `generator` for randomness.

        Values given in `__init__` are lost on the meta device. By default matrices are normal with
        a deviation of 0.02, biases are 0, other parameters are 1, and buffers are left unset.
        """
        if name not in dict(self.named_parameters()):
            return
        if tensor.ndim >= 2:
            tensor.normal_(0, 0.02, generator=generator)
        else:
            tensor.fill_(0.0 if "bias" in name.rpartition(".")[2] else 1.0)

    @property
    def head_layer(self) -> nn.Linear:
        return cast(nn.Linear, self.get_submodule(self.structure.head))

    def tie(self) -> None:
        for alias, source in self.structure.ties.items():
            module, _, attribute = alias.rpartition(".")
            setattr(self.get_submodule(module), attribute, self.get_parameter(source))

    def named_tensors(self) -> dict[str, Tensor]:
        """Parameters and buffers by the names that checkpoints use, without the ties' aliases."""
        parameters = self.named_parameters(remove_duplicate=False)
        found: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in (*parameters, *self.named_buffers()):
            if name not in self.structure.ties:
                found.setdefault(id(tensor), (name, tensor))
        return dict(found.values())
