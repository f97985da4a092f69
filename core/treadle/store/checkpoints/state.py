"""Takes the tensors out of nested state, leaving JSON, and puts them back."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.errors import Refused
from treadle.nn import Shard

TYPE_NAMES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
    torch.bool: "BOOL", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip
"""The types that a checkpoint can hold, as safetensors spells them."""


def flatten(value: Any, key: str, tensors: dict[str, Shard], is_first_rank: bool) -> Any:
    """JSON for `value`. Its tensors are added to `tensors`, under keys that begin with `key`."""

    def inner(child: Any, name: object) -> Any:
        part = str(name).replace("%", "%25").replace("/", "%2F")
        return flatten(child, f"{key}/{part}", tensors, is_first_rank)

    if isinstance(value, Shard):
        tensors[key] = value.like(_plain(value.local, key))
        return {"$": "shard", "key": key, "like": value.name}
    if isinstance(value, Tensor | np.ndarray):
        tensors[key] = Shard.whole(key, _plain(value, key), is_first_rank)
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
    raise _unfit(key, f"a value of type {type(value).__name__}")


def _plain(value: Tensor | NDArray[Any], key: str) -> Tensor:
    try:
        tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
    except (TypeError, ValueError):
        raise _unfit(key, f"an array of {value.dtype}") from None
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        raise _unfit(key, "a sparse or distributed tensor")
    if tensor.dtype not in TYPE_NAMES:
        raise _unfit(key, f"a tensor of {tensor.dtype}")
    return tensor


def _unfit(key: str, what: str) -> Refused:
    return Refused(
        f"{key}: a checkpoint can't hold {what}. "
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
