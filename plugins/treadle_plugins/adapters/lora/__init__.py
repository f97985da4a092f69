"""The `lora` adapter."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from treadle import Adapter, Finding, Model, Plan, Refused, Weights, import_extra
from treadle_plugins.adapters import patterns

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from treadle.nn import Network

_KEY = "model.adapter"


@dataclass(kw_only=True)
class LoRA(Adapter):
    """Freezes the model, and adds a product of two thin matrices to each linear layer's weight.

    A layer then computes with `W + alpha / rank · B A`, and only A and B train. Each projection has
    its own pair, as in PEFT, even where the model fuses several into one layer.
    """

    rank: Annotated[int, Field(ge=1)] = 16
    """The rows of A, and the columns of B."""
    alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 32
    """The product is scaled by `alpha / rank`."""
    targets: Annotated[tuple[str, ...], Field(min_length=1)] = ("*",)
    """Patterns for linear layers in the blocks, by transformers' names (`q_proj`) or ours."""
    base: Literal["bf16", "fp8", "nf4"] = "bf16"
    """How the blocks' frozen matrices are held. `bf16` leaves them unquantised, and so in fp32 if
    that is `train.precision`. `fp8` halves them and is faster on an H100. `nf4` is QLoRA's 4 bits,
    and needs the `nf4` extra."""

    def check(self, plan: Plan) -> Iterator[Finding]:
        if self.base == "nf4" and not importlib.util.find_spec("bitsandbytes"):
            import_extra("bitsandbytes", "nf4", f"{_KEY}.base: nf4")
        if plan.precision == "fp8":
            message = "fp8 is for weights that train. Under LoRA, hold the base in FP8 instead."
            fix = f"train.precision=auto {_KEY}.base=fp8"
            fix += " train.fp8_head=false" if plan.train.fp8_head else ""
            yield Finding("error", "train.precision", message, fix)
        if self.base != "bf16" and plan.layout.gathers:
            import torch

            if torch.__version__ < "2.13":
                message = (
                    f"torch {torch.__version__} can't shard a quantised base, so each rank holds "
                    "all of it, which the memory estimate doesn't count. torch 2.13 shards it."
                )
                yield Finding("warning", f"{_KEY}.base", message)
        if self.base == "nf4":
            yield from self._check_nf4_cuts(plan)

    def _check_nf4_cuts(self, plan: Plan) -> Iterator[Finding]:
        """Tensor parallelism must cut between the runs of weights that share a scale."""
        network, tp = plan.network, plan.layout.tp
        for name, dim in network.structure.tp_cuts.items():
            if name.endswith(".scales") and dim == 1 and network.get_parameter(name).shape[1] % tp:
                message = f"nf4 has a scale for each 64 inputs, and {tp} ranks can't divide {name}."
                yield Finding("error", f"{_KEY}.base", message, "strategy=fsdp2")
                return

    def attach(self, network: Network, model: Model) -> None:
        from treadle_plugins.adapters.lora.layer import LoRALinear, linear_layers

        network.requires_grad_(False)
        structure, layers = network.structure, linear_layers(network)
        if not layers:
            raise Refused(f"{_KEY}: the model's blocks have no linear layer for LoRA to adapt.")
        published = {name: model.published_names(network, name) for name in layers}
        projections = {
            (name, part): (theirs, name)
            for name in layers
            for part, theirs in enumerate(published[name])
        }
        chosen = patterns.select(projections, self.targets, f"{_KEY}.targets")
        cuts = dict(structure.tp_cuts)
        for name, layer in layers.items():
            is_several = len(published[name]) > 1
            adapted = LoRALinear(
                layer,
                base=self.base,
                fused=structure.match(structure.fused, name) if is_several else None,
                parts=[part for owner, part in chosen if owner == name],
                rank=self.rank,
                scale=self.alpha / self.rank,
            )
            network.set_submodule(name, adapted)
            own_cuts = adapted.tp_cuts(structure.match(structure.tp, name))
            cuts |= {f"{name}.{attribute}": dim for attribute, dim in own_cuts.items()}
        network.structure = replace(structure, tp_cuts=cuts)

    def starting_tensor(
        self, network: Network, name: str, base: Weights, generator: Generator
    ) -> Tensor | None:
        import torch

        from treadle_plugins.adapters.lora.layer import LoRALinear

        path, _, attribute = name.rpartition(".")
        layer = network.get_submodule(path)
        if not isinstance(layer, LoRALinear) or attribute == "bias":
            return None
        if attribute in ("weight", "scales"):
            weight = base(f"{path}.weight")
            assert weight is not None
            return layer.stored(weight, attribute)
        # B starts at zero, so training starts from the base. A is drawn as PEFT draws it.
        tensor = torch.zeros(network.get_parameter(name).shape)
        if attribute.startswith("lora_a"):
            bound = 1 / math.sqrt(layer.in_features)
            tensor.uniform_(-bound, bound, generator=generator)
        return tensor

    def merged_tensor(self, network: Network, name: str, weights: Weights) -> Tensor | None:
        from treadle_plugins.adapters.lora.layer import LoRALinear

        path, _, attribute = name.rpartition(".")
        layer = network.get_submodule(path)
        if not isinstance(layer, LoRALinear) or attribute != "weight":
            return None
        return layer.merged({own: weights(f"{path}.{own}") for own, _ in layer.named_parameters()})

    @property
    def formats(self) -> Sequence[str]:
        return ("peft",)

    def export(self, format: str, plan: Plan, weights: Weights, folder: Path) -> None:
        from treadle_plugins.adapters.lora import peft_export

        peft_export.write(plan, weights, self.rank, self.alpha, folder)
