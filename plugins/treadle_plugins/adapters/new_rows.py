"""Trains the rows of new tokens in an embedding or a head that is otherwise frozen.

The layer gains `new_rows`, which stand in for those rows of its weight, and `new_places`: for each
token 0, or if it is new, its place in `new_rows` counted from 1. Tensor parallelism divides
`new_places` as it does the weight, so each rank finds the new rows among its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle import Refused, Weights
from treadle.nn import Network


class _Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return _substitute(self, super().forward(input), self.new_places[input])  # type: ignore[index]


def _head_weight(head: Any) -> Tensor:
    return _substitute(head, head.weight, head.new_places)


def _substitute(layer: Any, rows: Tensor, places: Tensor) -> Tensor:
    table = functional.pad(layer.new_rows, (0, 0, 1, 0))
    return torch.where(places[..., None] > 0, functional.embedding(places, table, 0), rows)


def layers_by_token(network: Network) -> dict[str, Any]:
    """The embedding and the head, by name."""
    head = network.head_layer
    embeddings = (
        (name, layer)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Embedding) and layer.num_embeddings == head.out_features
    )
    if (embedding := next(embeddings, None)) is None:
        raise Refused("model: it has no nn.Embedding for its tokens, so new ones can't be trained.")
    return dict([embedding, (network.structure.head, head)])


def attach(network: Network, count: int) -> None:
    (embedding_name, embedding), (head_name, head) = layers_by_token(network).items()
    structure = network.structure
    ties, cuts = dict(structure.ties), dict(structure.tp_cuts)
    for name, layer in ((embedding_name, embedding), (head_name, head)):
        if layer.weight.requires_grad:
            continue
        tokens, width = layer.weight.shape
        layer.new_rows = nn.Parameter(torch.empty(count, width))
        layer.new_places = nn.Parameter(torch.empty(tokens, dtype=torch.int32), requires_grad=False)
        if layer is head or structure.match(structure.tp, name) == "embedding":
            cuts[f"{name}.new_places"] = 0
    if not embedding.weight.requires_grad:
        # A subclass, such as Gemma's which scales its result, still has the last word.
        kind = type(embedding)
        is_plain = kind is nn.Embedding
        embedding.__class__ = (
            _Embedding if is_plain else type(kind.__name__, (kind, _Embedding), {})
        )
    if not head.weight.requires_grad:
        structure = replace(structure, head_weight=_head_weight)
        if head.weight is embedding.weight:
            for attribute in ("new_rows", "new_places"):
                ties[f"{head_name}.{attribute}"] = f"{embedding_name}.{attribute}"
    network.structure = replace(structure, ties=ties, tp_cuts=cuts)
    network.tie()


def starting_tensor(
    network: Network, name: str, base: Weights, ids: Sequence[int]
) -> Tensor | None:
    layer, _, attribute = name.rpartition(".")
    if attribute == "new_rows":
        weight = base(f"{layer}.weight")
        assert weight is not None
        return weight[list(ids)]
    if attribute == "new_places":
        places = torch.zeros(network.get_parameter(name).shape, dtype=torch.int32)
        places[list(ids)] = torch.arange(1, len(ids) + 1, dtype=torch.int32)
        return places
    return None


def merged_tensor(network: Network, name: str, weights: Weights) -> Tensor | None:
    layer, _, attribute = name.rpartition(".")
    if attribute != "weight" or not hasattr(network.get_submodule(layer), "new_rows"):
        return None
    weight, rows, places = (weights(f"{layer}.{n}") for n in ("weight", "new_rows", "new_places"))
    assert weight is not None and rows is not None and places is not None
    merged = weight.to(torch.float32, copy=True)
    merged[places > 0] = rows.float()
    return merged
