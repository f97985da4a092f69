"""Where transformers' files keep a mixture's tensors: they have each expert's matrices apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from treadle_plugins.models.huggingface.names import Link, Names
from treadle_plugins.models.llama.hf_config import NAMES as DENSE

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.nn import Network


@dataclass(frozen=True, kw_only=True)
class StackedLink(Link):
    """A tensor of ours with a matrix for each expert. `theirs` lists them expert by expert."""

    experts: int

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        import torch

        return torch.unflatten(torch.cat(list(parts)), 0, (self.experts, -1))

    def split(self, ours: Tensor) -> dict[str, Tensor]:
        parts = ours.flatten(0, 1).chunk(len(self.theirs))
        return dict(zip(self.theirs, parts, strict=True))


class UnsharedRouterLink(Link):
    """For GLM without shared experts, whose files have empty matrices in their place."""

    def split(self, ours: Tensor) -> dict[str, Tensor]:
        shared = self.theirs[0].removesuffix("gate.weight") + "shared_experts"
        empty = {"gate": ours[:0], "up": ours[:0], "down": ours[:0].T}
        return super().split(ours) | {f"{shared}.{n}_proj.weight": t for n, t in empty.items()}


@dataclass(frozen=True, kw_only=True)
class MixtureNames(Names):
    """In `modules`, `#` stands for an expert's number."""

    is_glm: bool = False

    def link(self, network: Network, name: str) -> Link:
        link = super().link(network, name)
        if name.endswith(".router.bias"):
            theirs = link.theirs[0].removesuffix("bias") + "e_score_correction_bias"
            return replace(link, theirs=(theirs,))
        block, is_router, _ = name.partition(".router.weight")
        if is_router and self.is_glm and network.get_submodule(block).shared is None:
            return UnsharedRouterLink(**vars(link))
        if "#" not in link.theirs[0]:
            return link
        count = len(network.get_parameter(name))
        parts = tuple(part.replace("#", str(i)) for i in range(count) for part in link.theirs)
        return StackedLink(**vars(replace(link, theirs=parts)), experts=count)

    def links(self, network: Network) -> dict[str, Link]:
        """No architecture stores a router's load, and only GLM its bias."""
        absent = (".router.load",) if self.is_glm else (".router.load", ".router.bias")
        names = [name for name in network.named_tensors() if not name.endswith(absent)]
        return {name: self.link(network, name) for name in names}


_QWEN = {
    **DENSE.modules,
    "blocks.*.router": "model.layers.*.mlp.gate",
    "blocks.*.experts.gate_up": "model.layers.*.mlp.experts.#.{gate,up}_proj",
    "blocks.*.experts.down": "model.layers.*.mlp.experts.#.down_proj",
}
_MIXTRAL = {
    **DENSE.modules,
    "blocks.*.router": "model.layers.*.block_sparse_moe.gate",
    "blocks.*.experts.gate_up": "model.layers.*.block_sparse_moe.experts.#.{w1,w3}",
    "blocks.*.experts.down": "model.layers.*.block_sparse_moe.experts.#.w2",
}
_GLM = {
    **_QWEN,
    "blocks.*.shared.gate_up": "model.layers.*.mlp.shared_experts.{gate,up}_proj",
    "blocks.*.shared.down": "model.layers.*.mlp.shared_experts.down_proj",
}
NAMES = {
    "qwen3_moe": MixtureNames(modules=_QWEN, body=DENSE.body, derived=DENSE.derived),
    "mixtral": MixtureNames(modules=_MIXTRAL, body=DENSE.body, derived=DENSE.derived),
    "glm4_moe": MixtureNames(modules=_GLM, body=DENSE.body, derived=DENSE.derived, is_glm=True),
}
