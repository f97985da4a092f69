"""A rank's unsharded gradients, kept in fp32 through a step and handed to FSDP2 at its end.

Layers add to them as they do without FSDP2 (accumulating.py), so a micro-batch costs no copy, cast
or collective. Like FSDP2's gathered weights, each keeps its tensor, which compiled blocks refer to,
and gives up its memory when it isn't needed.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

from treadle.nn import Root
from treadle_plugins.strategies import accumulating
from treadle_plugins.strategies.slots import Slot


class WholeGradients:
    """Those of one of FSDP2's groups of parameters."""

    def __init__(
        self, group: Any, root: Root, slots: Mapping[int, Slot], working_type: torch.dtype
    ) -> None:
        """`slots` are the parameters that train, by the id of their tensor."""
        self._group = group
        self._totals: dict[Any, Tensor] = {}
        for parameter in group.fsdp_params:
            if slot := slots.get(id(parameter.sharded_param)):
                total = torch.empty(slot.tensor.shape, dtype=torch.float32, device=group.device)
                accumulating.connect(root, slot, total, working_type)
                total.untyped_storage().resize_(0)
                self._totals[parameter] = total
        group.pre_backward = partial(self._before_backward, group.pre_backward)
        group.post_backward = partial(self._after_backward, group.post_backward)
        if group.device.type == "cuda":
            group._reduce_scatter_comm = _SharingMemory(list(self._totals))

    def start_step(self) -> None:
        for parameter in self._totals:
            self._start_at_zero(parameter)

    def _start_at_zero(self, parameter: Any) -> None:
        total = self._totals[parameter]
        total.untyped_storage().resize_(total.nbytes)
        # `.data` has a version counter of its own. Autograd checks that of saved tensors.
        parameter.unsharded_accumulated_grad = total.data.zero_()

    def _handed_over(self) -> list[Any]:
        return [each for each in self._totals if each.unsharded_accumulated_grad is None]

    def _before_backward(self, pre_backward: Any, *arguments: Any) -> None:
        """A block that runs twice in the last pass is summed over the ranks twice."""
        for parameter in self._handed_over():
            self._start_at_zero(parameter)
        pre_backward(*arguments)

    def _after_backward(self, post_backward: Any, *arguments: Any) -> None:
        if not all(hasattr(each, "_unsharded_param") for each in self._group.fsdp_params):
            return  # It has never run, and FSDP2 would fail to find its gradients.
        post_backward(*arguments)
        for parameter in self._handed_over():
            self._totals[parameter].untyped_storage().resize_(0)


class _SharingMemory(DefaultReduceScatter):
    """Makes the sharded gradients out of the memory that the whole ones have given up.

    FSDP2 makes them on a stream of its own, and each stream has its own pool, so both sets would
    stay reserved. Sharing is safe only if they then live until the optimizer has waited for them:
    not if FSDP2 goes on to cast them, offload them or add them to earlier ones.
    """

    def __init__(self, parameters: list[Any]) -> None:
        self._computing, self._parameters = torch.cuda.current_stream(), parameters

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        shards = [parameter.sharded_param for parameter in self._parameters]
        lasts = all(s.dtype == dtype and s.grad is None for s in shards)
        offloads = any(parameter.offload_to_cpu for parameter in self._parameters)
        with torch.cuda.stream(self._computing if lasts and not offloads else None):
            return super().allocate(size, dtype=dtype, device=device)
