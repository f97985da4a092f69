"""Building modules whose tensors have shapes but no values."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


class _NothingToDraw(torch.overrides.TorchFunctionMode):
    """On the meta device `init.normal_` does nothing but import torch's compiler, for seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def on_meta() -> Iterator[None]:
    """Within it, a module is built with shapes alone, as a run builds its network."""
    with torch.device("meta"), _NothingToDraw():
        yield
