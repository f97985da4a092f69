"""A moving average of the weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from treadle import Callback, Context

if TYPE_CHECKING:
    from treadle.nn import Shard


@dataclass(kw_only=True)
class Average(Callback):
    """Keeps an exponential average of the weights, and ends by writing `average.safetensors`."""

    api_version = 1

    decay: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """How much of the average each step keeps."""

    def __post_init__(self) -> None:
        self._averages: dict[str, Shard] = {}

    def on_start(self, ctx: Context) -> None:
        # Each rank averages its own pieces. As `Shard`s, checkpoints recut them for any layout.
        for name, weight in ctx.engine.parameters.items():
            start = self._averages.get(name, weight).local
            self._averages[name] = weight.like(start.float().to(weight.local.device, copy=True))

    def on_step_end(self, ctx: Context) -> None:
        for name, weight in ctx.engine.parameters.items():
            self._averages[name].local.lerp_(weight.local.float(), 1 - self.decay)

    def on_end(self, ctx: Context) -> None:
        from safetensors.torch import save_file

        whole = {}
        with ctx.unhurried():
            for name, average in self._averages.items():
                gathered = average.gather()  # Every rank takes part.
                if ctx.is_main:
                    whole[name] = gathered.cpu()
            if ctx.is_main:
                ctx.check_writable()
                save_file(whole, ctx.folder.path / "average.safetensors")

    def state_dict(self) -> dict[str, Any]:
        return dict(self._averages)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages = dict(state)
