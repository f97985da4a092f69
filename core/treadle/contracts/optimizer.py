"""The `optimizer` slot: settings that yield an `Updater`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from treadle.contracts.component import Component

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.nn import Network, Shard


@dataclass(frozen=True, kw_only=True)
class Update:
    """One step's input to an `Updater`. Reading a tensor's value on the host stalls the GPU."""

    step: int
    """Counted from 1."""
    lr: float
    gradients: Mapping[str, Tensor]
    """For each parameter, a gradient shaped like its `Shard.local`. They may be overwritten."""
    divisor: Tensor
    """What to divide the gradients by in order to clip them: an fp32 scalar, at least 1."""
    skip: Tensor
    """An fp32 scalar. If it is 1, the gradients aren't finite and the weights must not change."""
    copies: dict[str, Tensor] = field(default_factory=dict)
    """bf16 copies of weights, offered where Triton works. Pop any that you write yourself."""


class Updater(ABC):
    """An optimizer's state on one rank. `treadle.nn.TorchUpdater` adapts a `torch.optim` one."""

    @abstractmethod
    def step(self, update: Update) -> None:
        """Change each parameter's `Shard.local` in place."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Nested dicts and lists of JSON values, `Shard`s, and tensors that all ranks share."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, on the CPU and cut for the present layout."""


class Optimizer(Component, ABC):
    lr: float
    """The peak learning rate, which the schedule scales."""

    weight_precision: ClassVar[Literal["fp32", "bf16"]] = "fp32"
    """The type of the weights that it updates, and of their gradients."""
    state_bytes: ClassVar[float] = 8
    """Its state for each parameter, for estimates of memory and disk."""

    @abstractmethod
    def build(self, parameters: Mapping[str, Shard], network: Network, seed: int) -> Updater:
        """Group this rank's pieces of the trainable parameters. `network` is there to describe."""
