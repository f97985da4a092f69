"""The engine for `fsdp2`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from treadle import Plan
from treadle.nn import Root, Shard
from treadle_plugins.strategies.engine import MeshEngine
from treadle_plugins.strategies.slots import Slot


class ShardedEngine(MeshEngine):
    def __init__(self, root: Root, plan: Plan, fabric: Fabric) -> None:
        if not dist.is_initialized():  # A single rank has joined no group.
            backend = "cpu:gloo,cuda:nccl" if fabric.device.type == "cuda" else "gloo"
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        super().__init__(root, plan, fabric)

    def allocate(self, slots: Mapping[str, Slot]) -> dict[str, Shard]:
        layout, mesh, on_gpu = self.plan.layout, self.mesh.for_fsdp(), self.device.type == "cuda"
        precision = MixedPrecisionPolicy(
            self.working_type, torch.float32, cast_forward_inputs=False
        )
        offload = CPUOffloadPolicy(pin_memory=on_gpu) if layout.offload else OffloadPolicy()
        # Before 2.13, FSDP2 takes only floating-point parameters. The others then stay whole.
        unsharded = {
            name: slot
            for name, slot in slots.items()
            if not slot.tensor.is_floating_point() and torch.__version__ < "2.13"
        }
        for slot in unsharded.values():
            slot.allocate(self.device)
        # One block at a time is whole, and unset, so no rank ever holds the model.
        self._modules: list[Any] = [*self.blocks, self.root]
        for module in self._modules:
            inside = set(module.modules())
            for slot in slots.values():
                if slot.tensor.is_meta and any(holder in inside for holder, _ in slot.holders):
                    trains = slot.tensor.requires_grad
                    slot.allocate(self.device, self.master_type if trains else self.working_type)
            fully_shard(
                module,
                mesh=mesh,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params={slot.tensor for slot in unsharded.values()},  # type: ignore[misc]
                reshard_after_forward=module is not self.root and not layout.keeps_gathered,
            )
        _reduce_unused_parameters(self._modules)
        self._sharded: dict[str, Any] = {
            name: slot.tensor for name, slot in slots.items() if name not in unsharded
        }
        whole = {name: self.shard(name, slot.tensor.detach()) for name, slot in unsharded.items()}
        if self.mesh.state.rank != 0:
            whole = {name: replace(shard, owner=False) for name, shard in whole.items()}
        return whole | {
            name: self.shard(name, p._local_tensor.detach(), self.mesh.state.span(len(p))[0])
            for name, p in self._sharded.items()
        }

    def weights_changed(self) -> None:
        for module in self._modules:
            module.reshard()  # After a pass without gradients, some weights are still gathered.

    def gradients(self) -> Mapping[str, Tensor]:
        return {
            name: torch.zeros_like(self.parameters[name].local)
            if p.grad is None
            else p.grad._local_tensor
            for name, p in self._sharded.items()
            if p.requires_grad
        }

    def before_pass(self, first: bool, last: bool) -> float:
        if first:
            for parameter in self._sharded.values():
                parameter.grad = None
        root = self._modules[-1]
        root.set_requires_all_reduce(last)
        # Weights that stay gathered through a pass don't change before the step's last one.
        root.set_reshard_after_backward(last, recurse=self.plan.layout.keeps_gathered)
        return self.mesh.state.size * self.mesh.replica.size  # FSDP2 averages; a sum is wanted.


def _reduce_unused_parameters(modules: list[Any]) -> None:
    """Ranks must reduce the same parameters, even an expert that only some of them used."""
    if hasattr(modules[-1], "set_reduce_scatter_unused_params"):
        modules[-1].set_reduce_scatter_unused_params(True)
        return
    for module in modules:  # torch 2.11 has no such switch.
        if group := module._get_fsdp_state()._fsdp_param_group:
            group.post_backward = partial(_after_zeros, group, group.post_backward)


def _after_zeros(group: Any, post_backward: Any, *arguments: Any) -> None:
    if group.is_unsharded:
        for parameter in group.fsdp_params:
            whole = parameter.unsharded_param
            if whole.requires_grad and whole.grad is None:
                whole.grad = torch.zeros_like(whole)
    post_backward(*arguments)
