"""How a network's tensors are named and laid out in transformers."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.nn import Fused, Network


@dataclass(frozen=True, kw_only=True)
class Link:
    """One tensor of ours, and the one or several that it is in transformers."""

    theirs: tuple[str, ...]
    fused: Fused | None
    transposed: bool
    by_token: bool
    """Whether it has a row for each token."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        parts = [part.T if self.transposed else part for part in parts]
        if self.fused is None:
            return parts[0]
        return self.fused.join(parts if len(parts) > 1 else parts[0].chunk(len(self.fused.sizes)))

    def split(self, ours: Tensor) -> dict[str, Tensor]:
        import torch

        parts = self.fused.split(ours) if self.fused else [ours]
        if len(parts) > len(self.theirs):
            parts = [torch.cat(parts)]
        return {n: p.T if self.transposed else p for n, p in zip(self.theirs, parts, strict=True)}


@dataclass(frozen=True, kw_only=True)
class Names:
    modules: Mapping[str, str]
    """Ours to theirs, with `*` for a block's number. A fused module lists its parts: `a.{q,k}`."""
    body: str
    """The prefix of all but the head, which files may leave out."""
    transposed: bool = False
    """Whether the matrices in blocks are stored as (inputs, outputs)."""
    derived: Sequence[str] = ()
    """Patterns of stored tensors that are no weights, such as masks."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tensors that files may hold a second time: the second name, to the first."""
    carried: Sequence[str] = ()
    """Patterns of weights that aren't trained here, and are exported as they came."""
    optional: Sequence[str] = ()
    """Patterns of weights that start afresh if a file has none of them."""

    def link(self, network: Network, name: str) -> Link:
        module, _, attribute = name.rpartition(".")
        number = re.search(r"\d+", module)
        template = self.modules.get(name) or (
            f"{self.modules[re.sub(r'[0-9]+', '*', module)]}.{attribute}"
        )
        before, *rest = re.split("[{}]", template.replace("*", number[0] if number else ""))
        theirs = [before + part + rest[1] for part in rest[0].split(",")] if rest else [before]
        return Link(
            theirs=tuple(theirs),
            fused=network.structure.match(network.structure.fused, module),
            transposed=self.transposed and bool(number) and network.get_parameter(name).ndim == 2,
            by_token=module in ("embedding", network.structure.head),
        )

    def links(self, network: Network) -> dict[str, Link]:
        return {name: self.link(network, name) for name in network.named_tensors()}

    def current(self, stored: str) -> str:
        """A stored tensor's name as transformers spells it today."""
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", stored))
        roots = {theirs.partition(".")[0] for theirs in self.modules.values()}
        return name if name.partition(".")[0] in roots else f"{self.body}.{name}"


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
