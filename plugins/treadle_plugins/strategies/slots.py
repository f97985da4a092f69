"""Keeps track of a network's tensors by their original names, while strategies replace them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from treadle.nn import Network


@dataclass
class Slot:
    """One parameter or buffer, and every attribute that holds it: more than one if it is tied."""

    shape: tuple[int, ...]
    is_buffer: bool
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)
    tp_cut: tuple[int, int] | None = None
    """The dimension that tensor parallelism divides, and where this rank's part of it starts."""
    first_expert: int | None = None
    """Where this rank's part of dimension 0 starts, if expert parallelism divides it."""

    @property
    def tensor(self) -> Tensor:
        return getattr(*self.holders[0])  # type: ignore[no-any-return]

    @property
    def offset(self) -> list[int]:
        dim, start = self.tp_cut or (0, self.first_expert or 0)
        return [start if index == dim else 0 for index in range(len(self.shape))]

    @property
    def is_divided(self) -> bool:
        """Whether the ranks of a tensor-parallel group hold different parts of it."""
        return self.tp_cut is not None or self.first_expert is not None

    def set(self, tensor: Tensor) -> None:
        if not self.is_buffer:
            tensor = nn.Parameter(tensor, self.tensor.requires_grad)
        for module, attribute in self.holders:
            setattr(module, attribute, tensor)

    def allocate(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        """Integers, such as a quantised weight's codes, keep their type."""
        kept = not self.tensor.is_floating_point()
        self.set(torch.empty_like(self.tensor, device=device, dtype=None if kept else dtype))


def slots_of(network: Network) -> dict[str, Slot]:
    tensors = network.named_tensors()
    slots = {n: Slot(tuple(t.shape), not isinstance(t, nn.Parameter)) for n, t in tensors.items()}
    by_identity = {id(tensor): slots[name] for name, tensor in tensors.items()}
    for module in network.modules():
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                by_identity[id(tensor)].holders.append((module, attribute))
    return slots


def slot_at(slots: dict[str, Slot], module: nn.Module, attribute: str) -> Slot:
    return next(slot for slot in slots.values() if (module, attribute) in slot.holders)
