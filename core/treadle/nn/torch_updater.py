"""Adapts a `torch.optim` optimizer to the `Updater` contract."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.contracts.optimizer import Update, Updater
from treadle.errors import Refused
from treadle.nn.shard import Shard


class TorchUpdater(Updater):
    """For an optimizer that was given each parameter's `Shard.local`.

    It must treat each element on its own, or else see only whole parameters. `peak_lr` is the
    `Optimizer.lr`: groups with another rate keep their ratio to it.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, parameters: Mapping[str, Shard], peak_lr: float
    ) -> None:
        self.optimizer = optimizer
        given = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        self.parameters = {n: shard for n, shard in parameters.items() if id(shard.local) in given}
        self.ratios = [group["lr"] / peak_lr if peak_lr else 1 for group in optimizer.param_groups]

    def step(self, update: Update) -> None:
        for group, ratio in zip(self.optimizer.param_groups, self.ratios, strict=True):
            group["lr"] = update.lr * ratio
        gradients = [update.gradients[name] for name in self.parameters]
        for shard, gradient in zip(self.parameters.values(), gradients, strict=True):
            shard.local.grad = gradient
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            # Fused optimizers take a loss scaler's two scalars, and so clip and skip in their pass.
            vars(self.optimizer).update(grad_scale=update.divisor, found_inf=update.skip)
            self.optimizer.step()
        elif not update.skip.item():
            torch._foreach_div_(gradients, update.divisor)
            self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                key: _stored(shard, key, v) for key, v in self.optimizer.state[shard.local].items()
            }
            for name, shard in self.parameters.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        names = {id(shard.local): name for name, shard in self.parameters.items()}
        tensors = [tensor for group in self.optimizer.param_groups for tensor in group["params"]]
        loaded = {
            index: {k: v.local if isinstance(v, Shard) else v for k, v in saved.items()}
            for index, tensor in enumerate(tensors)
            if (saved := state.get(names[id(tensor)]))
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": loaded})


def _stored(shard: Shard, key: str, value: Any) -> Any:
    if not isinstance(value, Tensor) or key == "step":
        return value
    if value.shape == shard.local.shape:
        return shard.like(value)
    if value.ndim and shard.local.shape != shard.shape:
        raise Refused(
            f"optimizer: its '{key}' isn't shaped like its parameter, so it can't be sharded. "
            "Use a strategy that keeps parameters whole."
        )
    return value
