"""A rank's piece of a tensor, and where in the whole it lies."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard:
    """One box of a whole tensor. Every rank has one of each, though it may have no rows."""

    name: str
    """The parameter or buffer that it is, or is laid out like."""
    local: Tensor
    """A plain tensor."""
    shape: tuple[int, ...]
    """Of the whole."""
    offset: tuple[int, ...]
    owner: bool
    """True on exactly one of the ranks that hold this same box."""

    @classmethod
    def whole(cls, name: str, tensor: Tensor, owner: bool = True) -> Shard:
        shape = tuple(tensor.shape)
        return cls(name=name, local=tensor, shape=shape, offset=(0,) * len(shape), owner=owner)

    def like(self, local: Tensor) -> Shard:
        """A tensor that is laid out as this one is: an optimizer's moment, say, or an average."""
        if local.shape != self.local.shape:
            raise ValueError(f"{self.name} is {self.local.shape} on this rank, not {local.shape}")
        return dataclasses.replace(self, local=local)

    def cut(self, whole: Tensor) -> Tensor:
        """This box of `whole`, as a view."""
        box = zip(self.offset, self.local.shape, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in box)]

    def gather(self) -> Tensor:
        """The whole tensor. All ranks call this together."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return self.local
        whole = torch.zeros(self.shape, dtype=self.local.dtype, device=self.local.device)
        if self.owner:
            self.cut(whole).copy_(self.local)
        dist.all_reduce(whole)
        return whole
