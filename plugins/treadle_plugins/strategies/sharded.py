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
from torch.distributed.tensor import Shard as ByDimension

from treadle import Plan
from treadle.nn import Root, Shard
from treadle_plugins.strategies.blocks import hide_hooks_from_selection
from treadle_plugins.strategies.engine import MeshEngine
from treadle_plugins.strategies.expert_parallel import experts_in
from treadle_plugins.strategies.mesh import Axis
from treadle_plugins.strategies.slots import Slot
from treadle_plugins.strategies.whole_gradients import WholeGradients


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
        experts = [e for root in self.roots for e in experts_in(root)] if layout.ep > 1 else []
        expert_mesh = self.mesh.for_experts() if experts else mesh
        self._modules: list[Any] = [*experts, *self.blocks, *self.roots]
        for module in self._modules:
            inside = set(module.modules())
            for slot in slots.values():
                if slot.tensor.is_meta and any(holder in inside for holder, _ in slot.holders):
                    trains = slot.tensor.requires_grad
                    slot.allocate(self.device, self.master_type if trains else self.working_type)
            fully_shard(
                module,
                mesh=expert_mesh if module in experts else mesh,
                shard_placement_fn=self._place_experts if module in experts else None,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params={slot.tensor for slot in unsharded.values()},  # type: ignore[misc]
                reshard_after_forward=module not in self.roots and not layout.keeps_gathered,
            )
            if module in experts and self.plan.train.recompute == "selective":
                hide_hooks_from_selection(module)
        self._whole: list[WholeGradients] = []
        if layout.keeps_gradients:
            trained = {id(s.tensor): s for s in slots.values() if s.tensor.requires_grad}
            for group in _groups_of(self._modules):
                self._whole.append(WholeGradients(group, self.root, trained, self.working_type))
        else:
            _reduce_unused_parameters(self._modules)
        self._sharded: dict[str, Any] = {
            name: slot.tensor for name, slot in slots.items() if name not in unsharded
        }
        whole = {name: self.shard(name, slot.tensor.detach()) for name, slot in unsharded.items()}
        if self.mesh.state.rank != 0:
            whole = {name: replace(shard, owner=False) for name, shard in whole.items()}
        return whole | {name: self._own_piece(name, p) for name, p in self._sharded.items()}

    def _place_experts(self, parameter: Tensor) -> ByDimension:
        """FSDP2 pads a dimension that its ranks don't divide, and a rank may have few experts."""
        ranks = self.mesh.expert_state.size
        even = (dim for dim, size in enumerate(parameter.shape) if size % ranks == 0)
        return ByDimension(next(even, 0))

    def _axis_of(self, name: str) -> Axis:
        """The ranks that shard a parameter."""
        return self.mesh.state if self.slots[name].first_expert is None else self.mesh.expert_state

    def _own_piece(self, name: str, parameter: Any) -> Shard:
        dim = parameter.placements[-1].dim
        start, _ = self._axis_of(name).span(parameter.shape[dim])
        return self.shard(name, parameter._local_tensor.detach(), start, dim)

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
            for whole in self._whole:
                whole.start_step()
        for root in self.roots:
            self.before_backward(root, last)
        return self._loss_factor

    @property
    def _loss_factor(self) -> int:
        """FSDP2 averages, and a sum is wanted. But the head adds to whole gradients by itself."""
        return 1 if self._whole else self.mesh.state.size * self.mesh.replica.size

    def before_backward(self, root: Any, last: bool) -> None:
        root.set_requires_gradient_sync(last or not self.plan.layout.keeps_gradients)
        root.set_requires_all_reduce(last)
        # Weights that stay gathered through a pass don't change before the step's last one.
        root.set_reshard_after_backward(last, recurse=self.plan.layout.keeps_gathered)

    def after_passes(self) -> None:
        """Undo as much of FSDP2's averaging as the loss's factor didn't."""
        for name, parameter in self._sharded.items():
            correction = self._axis_of(name).size * self.mesh.replica.size / self._loss_factor
            if correction != 1 and parameter.grad is not None:
                parameter.grad._local_tensor.mul_(correction)
        super().after_passes()


def _groups_of(modules: list[Any]) -> list[Any]:
    return [group for module in modules if (group := module._get_fsdp_state()._fsdp_param_group)]


def _reduce_unused_parameters(modules: list[Any]) -> None:
    """Ranks must reduce the same parameters, even an expert that only some of them used."""
    if hasattr(modules[-1], "set_reduce_scatter_unused_params"):  # torch 2.11 has no such switch.
        for module in modules:
            module.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in _groups_of(modules):
        group.post_backward = partial(_after_zeros, group, group.post_backward)


def _after_zeros(group: Any, post_backward: Any, *arguments: Any) -> None:
    if group.is_unsharded:
        for parameter in group.fsdp_params:
            whole = parameter.unsharded_param
            if whole.requires_grad and whole.grad is None:
                whole.grad = torch.zeros_like(whole)
    post_backward(*arguments)
