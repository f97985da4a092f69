"""A built-in model's `adapter`, its `freeze` patterns and its new tokens' rows, as one adapter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from treadle import Adapter, Model, Plan, Weights
from treadle_plugins.adapters import patterns

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from treadle.nn import Network


@dataclass(frozen=True, kw_only=True)
class Tuning(Adapter):
    adapter: Adapter | None
    freeze: tuple[str, ...]
    new_ids: tuple[int, ...]
    """The tokens that the pretrained model lacks. Their rows train even if the rest don't."""

    def attach(self, network: Network, model: Model) -> None:
        from treadle_plugins.adapters import new_rows

        before = sum(parameter.numel() for parameter in network.parameters())
        if self.adapter is not None:
            self.adapter.attach(network, model)
        names = {name: [name] for name, _ in network.named_parameters(remove_duplicate=False)}
        for name in patterns.select(names, self.freeze, "model.freeze"):
            network.get_parameter(name).requires_grad_(False)
        if self.new_ids:
            new_rows.attach(network, len(self.new_ids))
        # A weight costs 2 FLOPs a token forward, 2 for its input's gradient and 2 for its own.
        trained = sum(p.numel() for p in network.parameters() if p.requires_grad)
        flops = network.structure.flops_per_token or 6 * before
        flops -= min(2 * max(0, before - trained), flops / 3)
        network.structure = replace(network.structure, flops_per_token=flops)

    def starting_tensor(
        self, network: Network, name: str, base: Weights, generator: Generator
    ) -> Tensor | None:
        from treadle_plugins.adapters import new_rows

        tensor = new_rows.starting_tensor(network, name, base, self.new_ids)
        if tensor is None and self.adapter is not None:
            return self.adapter.starting_tensor(network, name, base, generator)
        return tensor

    def merged_tensor(self, network: Network, name: str, weights: Weights) -> Tensor | None:
        from treadle_plugins.adapters import new_rows

        tensor = new_rows.merged_tensor(network, name, weights)
        if tensor is None and self.adapter is not None:
            return self.adapter.merged_tensor(network, name, weights)
        return tensor

    @property
    def formats(self) -> Sequence[str]:
        return self.adapter.formats if self.adapter else ()

    def export(self, format: str, plan: Plan, weights: Weights, folder: Path) -> None:
        assert self.adapter is not None
        self.adapter.export(format, plan, weights, folder)
