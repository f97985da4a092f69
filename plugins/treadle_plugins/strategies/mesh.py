"""Which ranks work together on what."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from treadle import Layout

_TRIAL_BYTES = {"cuda": 2**24, "cpu": 2**10}
_ops = torch.ops._c10d_functional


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
    """Ranks are numbered (stage, replica, shard, cp, tp), so that the chattiest are neighbours."""

    def __init__(self, layout: Layout, device_type: str, timeout: timedelta) -> None:
        self._device_type, self._timeout = device_type, timeout
        # Gloo costs a socket for each pair of ranks, and only offloaded state needs it.
        self._backend = "nccl" if device_type == "cuda" and not layout.offload else None
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        outer = (layout.stages, layout.replicas)
        self._grid = grid = torch.arange(layout.devices).view(*outer, -1, layout.cp, layout.tp)
        self.tp = self._axis(grid, 4)
        self.cp = self._axis(grid, 3)
        self.state = self._axis(grid, 2, 3, always=layout.gathers)
        """The ranks that divide one copy of the state."""
        self.replica = self._axis(grid, 1)
        self.pp = self._axis(grid, 0)
        self.data_rank = self._rank // (layout.cp * layout.tp) % layout.data_ranks

        self._by_expert = grid.view(*outer, -1, layout.ep)
        self.ep = self._axis(self._by_expert, 3)
        self.expert_state = self.state
        """The ranks that divide one copy of the state of this rank's experts."""
        if layout.ep > 1:
            self.expert_state = self._axis(self._by_expert, 2, always=True)
        self.ends = self.pp.group
        """The first and last ranks of this rank's pipeline, if it is one of them."""
        if layout.stages > 2:
            pairs = grid[[0, -1]].flatten(1).T.tolist()
            self.ends, _ = dist.new_subgroups_by_enumeration(pairs, timeout, self._backend)

    def try_links(self) -> None:
        """Have each group do the collectives that training will ask of it, on a real payload.

        NCCL connects and takes its buffers at first use. So a faulty link shows now, before
        weights are loaded or memory is full.
        """
        for axis in (self.tp, self.cp, self.state, self.replica, self.ep, self.pp):
            if axis.size == 1 or axis.group is None:
                continue
            size, name = axis.size, axis.group.group_name
            rows = torch.ones(size, _TRIAL_BYTES[self._device_type] // 4 // size + 1)
            rows = rows.to(self._device_type)
            if axis is self.cp or axis is self.ep:
                rows = _ops.wait_tensor(_ops.all_to_all_single(rows, [1] * size, [1] * size, name))
            if axis is self.tp or axis is self.state:
                row = _ops.wait_tensor(_ops.reduce_scatter_tensor(rows, "sum", size, name))
                rows = _ops.wait_tensor(_ops.all_gather_into_tensor(row, size, name))
            if axis is self.tp or axis is self.replica or axis is self.pp:
                dist.all_reduce(rows, group=axis.group)
            rows[0, 0].item()  # Waits for the GPU.

    def for_fsdp(self) -> DeviceMesh:
        return self._device_mesh(self.state, self._grid[self.pp.rank, ..., self.tp.rank].flatten(1))

    def for_experts(self) -> DeviceMesh:
        return self._device_mesh(
            self.expert_state, self._by_expert[self.pp.rank, ..., self.ep.rank]
        )

    def _device_mesh(self, state: Axis, ranks: torch.Tensor) -> DeviceMesh:
        assert state.group is not None
        if self.replica.group is None:
            return DeviceMesh.from_group(state.group, self._device_type, mesh_dim_names=("shard",))
        return DeviceMesh.from_group(
            [self.replica.group, state.group],
            self._device_type,
            mesh=ranks,
            mesh_dim_names=("replica", "shard"),
        )

    def _axis(self, grid: torch.Tensor, *dims: int, always: bool = False) -> Axis:
        last = tuple(range(-len(dims), 0))
        teams = grid.movedim(dims, last).flatten(-len(dims)).flatten(0, -2).tolist()
        mine = next(team for team in teams if self._rank in team)
        group = None
        if len(teams) == 1 and (len(mine) > 1 or always):
            group = dist.group.WORLD
        elif len(mine) > 1 or always:
            group, _ = dist.new_subgroups_by_enumeration(teams, self._timeout, self._backend)
        return Axis(len(mine), mine.index(self._rank), group)
