"""Merges models that share an architecture, a few rows of one tensor at a time.

result = Σ weight × model / Σ weight + scale × (added - subtracted)

Rows of an embedding or a head are matched by their token. A row is averaged over the models that
have its token, and takes the difference only if both of those two models have it.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle import Refused
from treadle_plugins.models.huggingface.source import Source
from treadle_plugins.models.huggingface.tensors import StoredTensors
from treadle_plugins.tokenizers.codec import JsonCodec

_VALUES_AT_ONCE = 1 << 22
_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_BY_TOKEN = (
    "embed_tokens.weight", "embed_in.weight", "embed_out.weight", "wte.weight",
    "word_embeddings.weight", "lm_head.weight", "lm_head.bias", "predictions.bias",
    "predictions.decoder.weight", "predictions.decoder.bias",
)  # fmt: skip
"""The endings of the tensors that have a row for each token."""
_SHAPELESS_SETTINGS = ("model_type", "num_attention_heads", "n_head")
"""What must agree, and doesn't show in the tensors' shapes."""


@dataclass
class Ingredient:
    label: str
    """As the user named it."""
    source: Source

    @cached_property
    def tensors(self) -> StoredTensors:
        return StoredTensors(self.source.weight_files)

    @cached_property
    def names(self) -> list[str]:
        """Those of its weights, without the tables that older files stored beside them."""
        tables = (".attn.bias", ".attn.masked_bias", ".inv_freq", ".position_ids")
        return [name for name in self.tensors.shapes if not name.endswith(tables)]

    @cached_property
    def codec(self) -> JsonCodec:
        if not isinstance(codec := self.source.codec, JsonCodec):
            raise Refused(f"{self.label} has no tokenizer, so its rows can't be matched by token.")
        return codec

    def rows_for(self, frame: Ingredient, name: str) -> Tensor:
        """For each row of `frame`'s tensor, the row here that means the same, or -1."""
        count, own = frame.tensors.shapes[name][0], self.tensors.shapes[name][0]
        if not name.endswith(_BY_TOKEN):
            return torch.arange(count)
        ours, theirs = self.codec.definition.ids, frame.codec.definition.ids
        if ours == theirs and own >= count:
            return torch.arange(count)
        rows = [-1] * count
        for token, index in theirs.items():
            if index < count and ours.get(token, own) < own:
                rows[index] = ours[token]
        return torch.tensor(rows)

    def read(self, name: str, rows: Tensor) -> Tensor:
        """In fp32, with zeros for the rows that are -1."""
        values = torch.zeros(len(rows), *self.tensors.shapes[name][1:])
        if (present := rows >= 0).any():
            first, last = int(rows[present].min()), int(rows[present].max())
            span = self.tensors.read_rows(name, first, last + 1)
            values[present] = span[rows[present] - first].float()
        return values


@dataclass(kw_only=True)
class Merge:
    models: Sequence[Ingredient]
    weights: Sequence[float]
    difference: tuple[Ingredient, Ingredient] | None
    """The model to add, and the one to subtract."""
    scale: float

    @cached_property
    def frame(self) -> Ingredient:
        """The model whose config, vocabulary and types the result has."""
        return max(self.models, key=lambda model: model.codec.size)

    def check(self) -> None:
        frame = self.frame
        for name in frame.names:
            if frame.tensors.types[name] not in _TYPES or not frame.tensors.shapes[name]:
                raise Refused(f"{frame.label} has {name} in a form that can't be averaged.")
        for other in (*self.models, *(self.difference or ())):
            if fault := _mismatch(frame, other):
                raise Refused(f"{frame.label} and {other.label} can't be merged: {fault}.")

    def write_weights(self, path: Path) -> None:
        """A safetensors file. The library's own writer would need all of it in memory."""
        tensors, end = self.frame.tensors, 0
        names = sorted(self.frame.names, key=lambda name: -_TYPES[tensors.types[name]].itemsize)
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        for name in names:
            kind, shape = tensors.types[name], tensors.shapes[name]
            start, end = end, end + math.prod(shape) * _TYPES[kind].itemsize
            header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for name in names:
                for part in self._merged(name):
                    stored = part.to(_TYPES[tensors.types[name]])
                    if not stored.isfinite().all():
                        raise Refused(f"The merged {name} has values that are not finite.")
                    file.write(stored.flatten().view(torch.uint8).numpy().data)

    def _merged(self, name: str) -> Iterator[Tensor]:
        count, *rest = self.frame.tensors.shapes[name]
        ingredients = [*self.models, *(self.difference or ())]
        maps = [each.rows_for(self.frame, name) for each in ingredients]
        step = max(1, _VALUES_AT_ONCE // math.prod(rest))
        for first in range(0, count, step):
            rows = [own[first : first + step] for own in maps]
            values = [each.read(name, own) for each, own in zip(ingredients, rows, strict=True)]
            present = [(own >= 0).float().view(-1, *[1] * len(rest)) for own in rows]
            total, shares = torch.zeros(()), torch.zeros(())
            for weight, value, has in zip(self.weights, values, present, strict=False):
                total, shares = total + weight * value, shares + weight * has
            result = total / shares
            if self.difference:
                result += self.scale * (values[-2] - values[-1]) * present[-2] * present[-1]
            yield result


def _mismatch(frame: Ingredient, other: Ingredient) -> str | None:
    for key in _SHAPELESS_SETTINGS:
        if (ours := frame.source.config.get(key)) != (theirs := other.source.config.get(key)):
            return f"{key} is {ours} and {theirs}"
    if odd := sorted({*frame.names} ^ {*other.names}):
        return f"only {frame.label if odd[0] in frame.names else other.label} has {odd[0]}"
    for name in frame.names:
        shapes = frame.tensors.shapes[name], other.tensors.shapes[name]
        first = 1 if name.endswith(_BY_TOKEN) else 0
        if shapes[0][first:] != shapes[1][first:]:
            return f"{name} has the shapes {shapes[0]} and {shapes[1]}"
        if other.tensors.types[name] not in _TYPES:
            return f"{name} is stored as {other.tensors.types[name]}"
    ours, theirs = frame.codec.definition.ids, other.codec.definition.ids
    if ours != theirs and not any(name.endswith(_BY_TOKEN) for name in frame.names):
        return "their vocabularies differ, and Treadle doesn't know which tensors are by token"
    if 2 * len(ours.keys() & theirs.keys()) < min(len(ours), len(theirs)):
        return "their tokenizers have under half of their tokens in common"
    return None
