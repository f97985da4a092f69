"""Which ranks work together on what."""

import datetime
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from treadle import Layout


@dataclass(frozen=True)
class Axis:
    size: int
    rank: int
    group: dist.ProcessGroup | None

    def span(self, length: int) -> tuple[int, int]:
        """The start and size of this rank's part of `length` items, as `torch.chunk` cuts them."""
        each = -(-length // self.size)
        start = min(length, each * self.rank)
        return start, min(each, length - start)


class Mesh:
    """Ranks are numbered (replica, shard, cp, tp), so that the chattiest are neighbours."""

    def __init__(self, layout: Layout, device_type: str) -> None:
        self._device_type = device_type
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._grid = torch.arange(layout.devices).view(-1, layout.shards, layout.cp, layout.tp)
        self.tp = self._axis(3)
        self.cp = self._axis(2)
        self.state = self._axis(1, 2, always=layout.gathers)
        """The ranks that divide one copy of the state."""
        self.replica = self._axis(0)
        self.data_rank = self._rank // (layout.cp * layout.tp)

    def for_fsdp(self) -> DeviceMesh:
        assert self.state.group is not None
        if self.replica.group is None:
            return DeviceMesh.from_group(
                self.state.group, self._device_type, mesh_dim_names=("shard",)
            )
        return DeviceMesh.from_group(
            [self.replica.group, self.state.group],
            self._device_type,
            mesh=self._grid[..., self.tp.rank].flatten(1),
            mesh_dim_names=("replica", "shard"),
        )

    def _axis(self, *dims: int, always: bool = False) -> Axis:
        last = tuple(range(-len(dims), 0))
        teams = self._grid.movedim(dims, last).flatten(-len(dims)).flatten(0, -2).tolist()
        mine = next(team for team in teams if self._rank in team)
        group = None
        if len(teams) == 1 and (len(mine) > 1 or always):
            group = dist.group.WORLD
        elif len(mine) > 1 or always:
            # The core's watchdog ends hangs, and knows a rank that is only compiling.
            group, _ = dist.new_subgroups_by_enumeration(teams, timeout=datetime.timedelta(days=7))
        return Axis(len(mine), mine.index(self._rank), group)
