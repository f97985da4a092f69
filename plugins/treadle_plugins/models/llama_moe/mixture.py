"""What a mixture of experts has beyond a dense model's shape."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Mixture:
    experts: int
    active: int
    expert_ffn: int
    shared: int
    dense_layers: tuple[int, ...]
    scores: Literal["softmax", "sigmoid"]
    normalize: bool
    """Whether the weights of a token's experts are scaled to add up to 1."""


@dataclass(frozen=True, kw_only=True)
class Balancing:
    """Each is 0 if that kind of balancing is off."""

    loss_weight: float
    bias_rate: float
