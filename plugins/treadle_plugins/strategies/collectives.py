"""Collectives with gradients that torch.compile can trace, on (sequences, tokens, ...)."""

from typing import Any

import torch
from torch import Tensor

from treadle_plugins.strategies.mesh import Axis

_ops = torch.ops._c10d_functional


class Route:
    """An axis, reduced to what compiled code can hold as constants."""

    def __init__(self, axis: Axis) -> None:
        assert axis.group is not None
        self.size, self.rank, self.name = axis.size, axis.rank, axis.group.group_name


def _gather(x: Tensor, size: int, name: str) -> Tensor:
    parts: Tensor = _ops.wait_tensor(_ops.all_gather_into_tensor(x.contiguous(), size, name))
    return torch.unflatten(parts, 0, (size, -1)).transpose(0, 1).flatten(1, 2)


def _scatter(x: Tensor, size: int, name: str) -> Tensor:
    parts = x.unflatten(1, (size, -1)).transpose(0, 1).flatten(0, 1).contiguous()
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(parts, "sum", size, name))  # type: ignore[no-any-return]


def _exchange(x: Tensor, size: int, name: str, cut: int, join: int) -> Tensor:
    parts = x.unflatten(cut, (size, -1)).movedim(cut, 0).contiguous()
    got: Tensor = _ops.wait_tensor(_ops.all_to_all_single(parts, [1] * size, [1] * size, name))
    return got.movedim(0, join).flatten(join, join + 1)


def _send(x: Tensor, name: str, sent: list[int], received: list[int]) -> Tensor:
    return _ops.wait_tensor(_ops.all_to_all_single(x.contiguous(), received, sent, name))  # type: ignore[no-any-return]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, name: str) -> Tensor:
        ctx.route = (size, name)
        return _gather(x, size, name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _scatter(gradient, *ctx.route), None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, name: str) -> Tensor:
        ctx.route = (size, name)
        return _scatter(x, size, name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, *ctx.route), None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, name: str, cut: int, join: int) -> Tensor:
        ctx.back = (size, name, join, cut)
        return _exchange(x, size, name, cut, join)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _exchange(gradient, *ctx.back), None, None, None, None


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, sent: list[int], received: list[int]) -> Tensor:
        ctx.back = (name, received, sent)
        return _send(x, name, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _send(gradient, *ctx.back), None, None, None


def gather_sequence(x: Tensor, route: Route) -> Tensor:
    """From each rank's part of the sequence to the whole."""
    return _Gather.apply(x, route.size, route.name)  # type: ignore[no-any-return, no-untyped-call]


def scatter_sequence(x: Tensor, route: Route) -> Tensor:
    """From each rank's term of a sum to this rank's part of the sequence of that sum."""
    return _Scatter.apply(x, route.size, route.name)  # type: ignore[no-any-return, no-untyped-call]


def exchange(x: Tensor, route: Route, cut: int, join: int) -> Tensor:
    """Divide dimension `cut` among the ranks, and make dimension `join` whole."""
    return _Exchange.apply(x, route.size, route.name, cut, join)  # type: ignore[no-any-return, no-untyped-call]


def send_rows(x: Tensor, route: Route, sent: list[int], received: list[int]) -> Tensor:
    """Give rank i the next `sent[i]` rows, and take `received[i]` rows from it."""
    return _Send.apply(x, route.name, sent, received)  # type: ignore[no-any-return, no-untyped-call]
