"""The engine for `single`, `ddp` and `tp`, where a rank holds its weights all the time.

In bf16 the network has working copies of the master weights, refreshed once a step. A frozen
weight has no master. Gradients are summed over micro-batches, and then over replicas, in one flat
buffer for each block.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.nn import Shard
from treadle_plugins.strategies import accumulating, fp8
from treadle_plugins.strategies.engine import MeshEngine
from treadle_plugins.strategies.slots import Slot

_ALIGNMENT = 128


class ReplicatedEngine(MeshEngine):
    def allocate(self, slots: Mapping[str, Slot]) -> dict[str, Shard]:
        self._copies: dict[str, Tensor] = {}
        shards = {}
        for name, slot in slots.items():
            slot.allocate(self.device, self.working_type)
            master = working = slot.tensor.detach()
            if slot.tensor.requires_grad and self.master_type != self.working_type:
                master = torch.empty_like(working, dtype=self.master_type)
                self._copies[name] = working
            shards[name] = self.shard(name, master)

        # A parameter goes in its block's bucket, or in the last if it is outside or shared.
        block_of = {module: i for i, block in enumerate(self.blocks) for module in block.modules()}
        members: list[list[str]] = [[] for _ in range(len(self.blocks) + 1)]
        for name, slot in slots.items():
            if slot.tensor.requires_grad:
                homes = {block_of.get(module, -1) for module, _ in slot.holders}
                members[homes.pop() if len(homes) == 1 else -1].append(name)
        self._gradients: dict[str, Tensor] = {}
        self._buckets = [self._bucket({name: slots[name] for name in names}) for names in members]

        self._unsummed: list[int] = []
        self._sums: list[Any] = []
        self._entered: list[int] | None = None
        if self.mesh.replica.size > 1:
            for index, block in enumerate(self.blocks):
                block.register_forward_pre_hook(partial(self._enter_block, index))
        return shards

    def _bucket(self, slots: Mapping[str, Slot]) -> Tensor:
        sizes = [-(-slot.tensor.numel() // _ALIGNMENT) * _ALIGNMENT for slot in slots.values()]
        flat = torch.zeros(sum(sizes), dtype=self.master_type, device=self.device)
        for (name, slot), room in zip(slots.items(), flat.split(sizes), strict=True):
            parameter = slot.tensor
            # `.data` gives each its own version counter, which autograd checks on saved tensors.
            total = self._gradients[name] = room[: parameter.numel()].view_as(parameter).data
            if total.dtype == parameter.dtype:
                parameter.grad = total.data
            else:
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, total.data))
            if self.graphs:  # A CUDA graph would otherwise add to a copy of it.
                torch._dynamo.mark_static_address(total, guard=False)
            accumulating.connect(self.root, slot, total, self.working_type)
        return flat

    def weights_changed(self) -> None:
        self._refresh(self._copies)

    def working_copies(self) -> dict[str, Tensor]:
        return dict(self._copies) if self.root.kernels else {}

    def weights_updated(self, stale: Collection[str]) -> None:
        self._refresh(stale if self.root.kernels else self._copies)

    def _refresh(self, names: Collection[str]) -> None:
        if names:
            masters = [self.parameters[name].local for name in names]
            torch._foreach_copy_([self._copies[name] for name in names], masters)

    def gradients(self) -> Mapping[str, Tensor]:
        return self._gradients

    def before_pass(self, first: bool, last: bool) -> float:
        if first:
            for bucket in self._buckets:
                bucket.zero_()
            for block in self.blocks if self.plan.precision == "fp8" else ():
                fp8.begin_step(block, self.plan.layout.keeps_casts)
        self._entered = [] if last else None
        self._unsummed = [*reversed(range(len(self.blocks))), len(self.blocks)]
        return 1.0

    def _enter_block(self, index: int, _block: nn.Module, inputs: tuple[Any, ...]) -> None:
        """In the last pass, sum each block's gradients over replicas while earlier blocks run.

        Backward reaches a block's input only after it has left all blocks that were entered later.
        """
        entered = self._entered
        if entered is None or index in entered:
            return
        entered.append(index)
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].requires_grad:
            after = len(entered)
            inputs[0].register_hook(lambda _: self._start_sums(entered[after:]))

    def _start_sums(self, finished: Collection[int]) -> None:
        """Ranks pair their sums up by order alone, so all keep one order, from the last block to
        the first, even if they skipped different blocks.
        """
        while self._unsummed and self._unsummed[0] in finished:
            if len(bucket := self._buckets[self._unsummed.pop(0)]):
                wide = bucket.float()  # The bucket itself, unless the optimizer keeps bf16.
                work = dist.all_reduce(wide, group=self.mesh.replica.group, async_op=True)
                self._sums.append(work)
                if wide is not bucket:
                    work.wait()
                    bucket.copy_(wide)

    def after_passes(self) -> None:
        self._entered = None
        if self.mesh.replica.size > 1:
            self._start_sums(range(len(self._buckets)))
            for work in self._sums:
                work.wait()
            self._sums.clear()
        super().after_passes()


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None:
        total.add_(parameter.grad)
        parameter.grad = None
