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
    def __init__(
        self, root: Root, slots: Mapping[str, Slot], groups: list[Any], device: torch.device,
        working_type: torch.dtype,
    ) -> None:  # fmt: skip
        """`groups` are FSDP2's groups of parameters."""
        trained = {id(slot.tensor): slot for slot in slots.values() if slot.tensor.requires_grad}
        self._totals: dict[Any, Tensor] = {}
        for group in groups:
            for parameter in group.fsdp_params:
                if slot := trained.get(id(parameter.sharded_param)):
                    total = torch.empty(slot.tensor.shape, dtype=torch.float32, device=device)
                    accumulating.connect(root, slot, total, working_type)
                    total.untyped_storage().resize_(0)
                    self._totals[parameter] = total
            group.post_backward = partial(self._after_backward, group, group.post_backward)

    def start_step(self) -> None:
        for parameter, total in self._totals.items():
            total.untyped_storage().resize_(total.nbytes)
            # `.data` has a version counter of its own. Autograd checks that of saved tensors.
            parameter.unsharded_accumulated_grad = total.data.zero_()

    def _after_backward(self, group: Any, post_backward: Any, *arguments: Any) -> None:
        if not all(hasattr(parameter, "_unsharded_param") for parameter in group.fsdp_params):
            return  # It has never run, and FSDP2 would fail to find its gradients.
        post_backward(*arguments)
        for parameter in group.fsdp_params:
            if parameter in self._totals and parameter.unsharded_accumulated_grad is None:
                self._totals[parameter].untyped_storage().resize_(0)  # FSDP2 has taken a copy.


class SharingMemory(DefaultReduceScatter):
    """Makes the sharded gradients out of the memory that the whole ones have given up.

    FSDP2 makes them on a stream of its own, and each stream has its own pool, so both sets would
    stay reserved. This is safe only if they then live until the optimizer has waited for them: not
    if FSDP2 goes on to cast them, offload them or add them to earlier ones.
    """

    def __init__(self) -> None:
        self._computing = torch.cuda.current_stream()

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        with torch.cuda.stream(self._computing):
            return super().allocate(size, dtype=dtype, device=device)
