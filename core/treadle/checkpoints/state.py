"""Takes the tensors out of nested state, leaving JSON, and puts them back."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.errors import Refused
from treadle.nn import Shard


def flatten(value: Any, key: str, tensors: dict[str, Shard], is_first_rank: bool) -> Any:
    """JSON for `value`. Its tensors are added to `tensors`, under keys that begin with `key`."""

    def inner(child: Any, name: object) -> Any:
        return flatten(child, f"{key}/{str(name).replace('/', '//')}", tensors, is_first_rank)

    if isinstance(value, Shard):
        tensors[key] = value
        return {"$": "shard", "key": key, "like": value.name}
    if isinstance(value, Tensor | np.ndarray):
        tensors[key] = Shard.whole(key, torch.as_tensor(value).detach(), is_first_rank)
        return {"$": "tensor" if isinstance(value, Tensor) else "array", "key": key}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [inner(child, index) for index, child in enumerate(value)]
        return items if isinstance(value, list) else {"$": "tuple", "items": items}
    if isinstance(value, Mapping):
        if all(isinstance(name, str) and name != "$" for name in value):
            return {name: inner(child, name) for name, child in value.items()}
        pairs = [[inner(k, f"key{i}"), inner(v, i)] for i, (k, v) in enumerate(value.items())]
        return {"$": "dict", "items": pairs}
    raise Refused(
        f"{key}: a checkpoint can't hold a {type(value).__name__}. "
        "state_dict() must give dicts and lists of JSON values, tensors and Shards."
    )


def restore(stored: Any, whole: Callable[[str], Tensor], shard: Callable[[str, str], Shard]) -> Any:
    """The reverse of `flatten`, given how to read a key whole, and laid out like a parameter."""
    if isinstance(stored, list):
        return [restore(child, whole, shard) for child in stored]
    if not isinstance(stored, dict):
        return stored
    match stored.get("$"):
        case "shard":
            return shard(stored["key"], stored["like"])
        case "tensor":
            return whole(stored["key"])
        case "array":
            return whole(stored["key"]).numpy()
        case "float":
            return float(stored["value"])
        case "tuple":
            return tuple(restore(stored["items"], whole, shard))
        case "dict":
            return dict(restore(stored["items"], whole, shard))
    return {name: restore(child, whole, shard) for name, child in stored.items()}
