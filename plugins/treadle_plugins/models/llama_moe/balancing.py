"""Keeps the experts evenly used, from each whole step's counts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from treadle.nn import Balancer
from treadle_plugins.models.llama_moe.mixture import Balancing, Mixture

_FIGURES = ("load_min", "load_max", "router_entropy")
_STARVED = 0.1
"""An expert is starved if it gets less than this part of the even share."""
_COLLAPSED = 0.25
"""A router has collapsed if it starves this part of its experts, for `_PATIENCE` steps."""
_PATIENCE = 200


class RouterBalancer(Balancer):
    def __init__(self, layers: Sequence[int], mixture: Mixture, balancing: Balancing) -> None:
        self.layers, self.active, self.balancing = layers, mixture.active, balancing
        self.sizes = {f"blocks.{layer}": mixture.experts + 1 for layer in layers}
        self.names = [f"{figure}/{layer}" for figure in _FIGURES for layer in layers]
        self.names.append("starved_experts")
        self._collapsed_since: int | None = None
        self._has_warned = False

    def after_step(
        self, counts: Mapping[str, Tensor], buffers: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """With load = tokens / even share, DeepSeek-V3's rule is bias += rate · sign(1 - load)."""
        stacked = torch.stack([counts[block] for block in self.sizes])
        tokens, entropy = stacked[:, :-1], stacked[:, -1]
        choices = tokens.sum(1, keepdim=True)
        # A step may be all padding.
        load = torch.where(choices > 0, tokens * tokens.shape[1] / choices, 1.0)
        loads = [buffers[f"{block}.router.load"] for block in self.sizes]
        torch._foreach_copy_(loads, list(load.float()))
        if rate := self.balancing.bias_rate:
            biases = [buffers[f"{block}.router.bias"] for block in self.sizes]
            torch._foreach_add_(biases, list((1 - load).sign().float() * rate))
        mean_entropy = entropy * self.active / choices[:, 0].clamp(min=1)
        starved = (load < _STARVED).double().mean(1).max()
        figures = (*load.amin(1), *load.amax(1), *mean_entropy, starved)
        return dict(zip(self.names, figures, strict=True))

    def warnings(self, step: int, metrics: Mapping[str, float]) -> Iterator[str]:
        """Routers are often uneven for their first steps, and recover."""
        if metrics["starved_experts"] < _COLLAPSED:
            self._collapsed_since, self._has_warned = None, False
            return
        if self._collapsed_since is None:
            self._collapsed_since = step
        if self._has_warned or step - self._collapsed_since < _PATIENCE:
            return
        self._has_warned = True
        busiest = max(self.layers, key=lambda layer: metrics[f"load_max/{layer}"])
        yield (
            f"A router has collapsed: since step {self._collapsed_since}, at least "
            f"{_COLLAPSED:.0%} of a layer's experts have had under {_STARVED:.0%} of their even "
            f"share of tokens. The busiest expert, in layer {busiest}, has "
            f"{metrics[f'load_max/{busiest}']:.1f} times its share. Try a lower optimizer.lr, or "
            f"{self._stronger()}"
        )

    def _stronger(self) -> str:
        if self.balancing.bias_rate:
            return f"model.bias_rate={3 * self.balancing.bias_rate:g}"
        if self.balancing.loss_weight:
            return f"model.balance_weight={3 * self.balancing.loss_weight:g}"
        return "model.balance=loss"
