"""A callback that notes what the callback on trial holds, when training starts and ends."""

import json
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from treadle.contracts.callback import Callback
from treadle.loop.context import Context
from treadle.nn import Shard
from treadle_tools.conformance.bench import CALLBACK

FILE = "probe.json"


@dataclass(kw_only=True)
class Probe(Callback):
    def on_start(self, ctx: Context) -> None:
        self._at_start = _attributes(ctx)

    def on_end(self, ctx: Context) -> None:
        if ctx.is_main:
            notes = {"start": self._at_start, "end": _attributes(ctx)}
            (ctx.folder.path / FILE).write_text(json.dumps(notes), encoding="utf-8")


def _attributes(ctx: Context) -> dict[str, str]:
    held = getattr(ctx.plan.callbacks[CALLBACK], "__dict__", {})
    return {name: repr(_summary(value, 6)) for name, value in held.items()}


def _summary(value: Any, depth: int) -> Any:
    """Plain data as it is, tensors by their sums, and nothing of other objects."""
    if isinstance(value, Shard):
        value = value.local
    if isinstance(value, Tensor):
        return None if value.is_meta else value.detach().double().abs().sum().item()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping) and depth:
        return {str(key): _summary(value[key], depth - 1) for key in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | deque) and depth:
        return [_summary(item, depth - 1) for item in value]
    return value if isinstance(value, bool | int | float | str) else None
