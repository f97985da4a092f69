"""The update of `lean_adamw`: fp32 arithmetic, stored in bf16 with stochastic rounding."""

import logging
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle import Update, Updater
from treadle.nn import Shard
from treadle_plugins.optimizers.adamw import AdamW

_PLAIN_CHUNK = 1 << 22
"""Elements at a time when uncompiled, which bounds the fp32 temporaries."""


class LeanUpdater(Updater):
    def __init__(self, settings: AdamW, parameters: Mapping[str, Shard], seed: int) -> None:
        self.settings, self.parameters, self.seed = settings, parameters, seed
        self.means = {name: torch.zeros_like(s.local) for name, s in parameters.items()}
        self.squares = {name: torch.zeros_like(s.local) for name, s in parameters.items()}
        self.count = 0
        self.fused: Callable[..., None] | None = None
        if all(shard.local.is_cuda for shard in parameters.values()):
            self.fused = torch.compile(lean_step, dynamic=True)

    def step(self, update: Update) -> None:
        self.count += 1
        (beta1, beta2), device = self.settings.betas, update.skip.device
        rates = (update.lr / (1 - beta1**self.count), 1 / math.sqrt(1 - beta2**self.count))
        shrinks = [1 - update.lr * self.settings.decay_of(s) for s in self.parameters.values()]
        # Numbers that change are passed as tensors, or each step would compile anew.
        numbers = _send([[beta1, beta2, self.settings.eps, *rates, s] for s in shrinks], device)
        keys = _send([self._key(shard, update.step) for shard in self.parameters.values()], device)
        for index, (name, shard) in enumerate(self.parameters.items()):
            tensors = (shard.local, update.gradients[name], self.means[name], self.squares[name])
            flat = [tensor.view(-1) for tensor in tensors]
            scalars = (numbers[index].clone(), update.divisor, update.skip)
            if len(flat[0]) > 1 and not self._try_fused(*flat, keys[index].clone(), *scalars):
                for first in range(0, len(flat[0]), _PLAIN_CHUNK):
                    part = [tensor[first : first + _PLAIN_CHUNK] for tensor in flat]
                    lean_step(part[0], part[1], part[2], part[3], keys[index] + first, *scalars)
            elif len(flat[0]) == 1:
                lean_step(flat[0], flat[1], flat[2], flat[3], keys[index], *scalars)

    def _try_fused(self, *arguments: Tensor) -> bool:
        if self.fused is not None:
            try:
                self.fused(*(argument.detach() for argument in arguments))
            except torch._dynamo.exc.TorchDynamoException as error:
                logging.getLogger("treadle").warning(f"lean_adamw runs uncompiled: {error}")
                self.fused = None
        return self.fused is not None

    def _key(self, shard: Shard, step: int) -> int:
        """With an element's index added, this decides its rounding: no generator has state."""
        first = shard.offset[0] * math.prod(shard.shape[1:]) if shard.shape else 0
        return zlib.crc32(repr((self.seed, step, shard.name, shard.offset[1:])).encode()) + first

    def state_dict(self) -> dict[str, Any]:
        moments = {
            name: {"mean": shard.like(self.means[name]), "square": shard.like(self.squares[name])}
            for name, shard in self.parameters.items()
        }
        return {"count": self.count, "moments": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for name in self.parameters:
            self.means[name].copy_(state["moments"][name]["mean"].local)
            self.squares[name].copy_(state["moments"][name]["square"].local)


def lean_step(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    key: Tensor,
    numbers: Tensor,
    divisor: Tensor,
    skip: Tensor,
) -> None:
    beta1, beta2, eps, rate, correction, shrink = numbers.unbind()
    clipped = gradient.float() / divisor
    new_mean = beta1 * mean.float() + (1 - beta1) * clipped
    new_square = beta2 * square.float() + (1 - beta2) * clipped * clipped
    new_weight = weight.float() * shrink - rate * new_mean / (new_square.sqrt() * correction + eps)
    noise = _hash(torch.arange(len(weight), device=weight.device) + key)
    for stored, new, bits in (
        (weight, new_weight, noise),
        (mean, new_mean, noise >> 16),
        (square, new_square, noise >> 8),
    ):
        stored.copy_(torch.where(skip > 0, stored, round_at_random(new, bits.int())))


def round_at_random(exact: Tensor, noise: Tensor) -> Tensor:
    """bf16 is the top half of fp32: add 16 random bits to the bottom half, and cut that off."""
    bits = (exact.view(torch.int32) + (noise & 0xFFFF)) & -0x10000
    return bits.view(torch.float32).bfloat16()


def _hash(value: Tensor) -> Tensor:
    """32 well-mixed bits for each int64, by multiplying and folding."""
    for _ in range(2):
        value = ((value ^ (value >> 16)) & 0xFFFFFFFF) * 0x45D9F3B & 0xFFFFFFFF
    return value ^ (value >> 16)


def _send(values: list[Any], device: torch.device) -> Tensor:
    return torch.tensor(values, pin_memory=device.type == "cuda").to(device, non_blocking=True)
