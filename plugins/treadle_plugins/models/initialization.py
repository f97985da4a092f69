"""The starting weights of the built-in transformers."""

import math

import torch
from torch import Tensor


def initialize_transformer(
    name: str, tensor: Tensor, generator: torch.Generator, std: float, layers: int
) -> None:
    """Normal matrices, smaller where they add to the residual stream, which depth would grow."""
    if tensor.ndim < 2:
        tensor.fill_(0.0 if name.endswith("bias") else 1.0)
    elif name.endswith((".out.weight", ".down.weight")):
        tensor.normal_(0, std / math.sqrt(2 * layers), generator=generator)
    else:
        tensor.normal_(0, std, generator=generator)
