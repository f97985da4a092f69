"""The experts' SwiGLU, with the activation and the router's weights inside the grouped matmuls.

    y = (w silu(g) u) down[expert].T,   where g, u = x up[expert].T

Weighing before `down` means that backward needs no output of `down`. As in feed_forward_ops.py, a
layer's `Fusion` allows this, and may have a `total` that its weight's gradient is added to. The
twin is `SwiGLUExperts.forward` without one.
"""

from typing import Any

import torch
from torch import Tensor, nn

from treadle.nn import Fusion
from treadle_plugins.models.kernels.totals import weight_and_total

_BAND = 128
"""The rows in a tile of the kernels."""


def fills_tiles(down: Any) -> bool:
    return all(size % 256 == 0 for size in down.weight.shape[1:])


def suits(rows: Tensor, up: Any, down: Any) -> bool:
    granted = all(Fusion.of(layer) is not None for layer in (up, down))
    reaches_totals = rows.requires_grad or not torch.is_grad_enabled()
    return granted and fills_tiles(down) and reaches_totals and len(rows) > 0


def feed_forward(
    rows: Tensor, weights: Tensor, sizes: Tensor, up: nn.Module, down: nn.Module
) -> Tensor:
    matrices, totals = zip(weight_and_total(up), weight_and_total(down), strict=True)
    sizes = sizes.int()
    groups = (sizes, *bands_of(sizes, len(rows)))
    return _Fused.apply(rows, weights.float(), *matrices, *totals, *groups)  # type: ignore[no-any-return, no-untyped-call]


def bands_of(sizes: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Cut each expert's rows into bands, and give a table of them and their number.

    A band has its expert, that expert's first row and size, and its own first row within those.
    The table is as long as any routing could need.
    """
    counts = (sizes + _BAND - 1) // _BAND
    ends = counts.cumsum(0)
    band = torch.arange(rows // _BAND + len(sizes), device=sizes.device)
    expert = (band[:, None] >= ends[:-1]).sum(1)
    starts, row = sizes.cumsum(0) - sizes, (band - (ends - counts)[expert]) * _BAND
    return torch.stack([expert, starts[expert], sizes[expert], row], 1).int(), counts.sum().int()


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, up: Tensor, down: Tensor, up_total: Tensor | None,
        down_total: Tensor | None, sizes: Tensor, bands: Tensor, count: Tensor,
    ) -> Tensor:  # fmt: skip
        values, groups = _activate(x, weights, up, bands, count)
        ctx.save_for_backward(
            x, weights, up, down, up_total, down_total, sizes, bands, count, values, groups
        )
        return _project(values, down, bands, count)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, up, down, up_total, down_total, sizes, bands, count, values, groups = (
            ctx.saved_tensors
        )
        _, _, up_needs, down_needs, *_ = ctx.needs_input_grad
        inner, weights_grad = _inner_gradient(
            upstream, weights, down, groups, values, down_total, sizes, bands, count
        )
        return (
            _input_gradient(inner, up, x, up_total, sizes, bands, count),
            weights_grad,
            _weight_gradient(inner, x, sizes) if up_needs else None,
            _weight_gradient(upstream, values, sizes) if down_needs else None,
            None, None, None, None, None,
        )  # fmt: skip


def _kernels() -> Any:
    from treadle_plugins.models.kernels import expert_kernels  # Needs Triton.

    return expert_kernels


@torch.library.custom_op("treadle::expert_activate", mutates_args=())
def _activate(
    x: Tensor, weights: Tensor, up: Tensor, bands: Tensor, count: Tensor
) -> tuple[Tensor, Tensor]:
    return _kernels().swiglu_matmul(bands.contiguous(), count, x, up, weights)  # type: ignore[no-any-return]


@torch.library.custom_op("treadle::expert_project", mutates_args=())
def _project(values: Tensor, down: Tensor, bands: Tensor, count: Tensor) -> Tensor:
    return _kernels().matmul(bands.contiguous(), count, values, down, backward=False)  # type: ignore[no-any-return]


# The next two write to `total` without declaring it, as strategies/accumulating.py explains.
@torch.library.custom_op("treadle::expert_inner_gradient", mutates_args=())
def _inner_gradient(
    upstream: Tensor, weights: Tensor, down: Tensor, groups: Tensor, values: Tensor,
    total: Tensor | None, sizes: Tensor, bands: Tensor, count: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if total is not None:
        _kernels().outer_matmul(sizes, upstream, values, total, add=True)
    return _kernels().unswiglu_matmul(bands.contiguous(), count, upstream, down, weights, groups)  # type: ignore[no-any-return]


@torch.library.custom_op("treadle::expert_input_gradient", mutates_args=())
def _input_gradient(
    inner: Tensor, up: Tensor, x: Tensor, total: Tensor | None,
    sizes: Tensor, bands: Tensor, count: Tensor,
) -> Tensor:  # fmt: skip
    if total is not None:
        _kernels().outer_matmul(sizes, inner, x, total, add=True)
    return _kernels().matmul(bands.contiguous(), count, inner, up, backward=True)  # type: ignore[no-any-return]


def _new_stack(left: Tensor, right: Tensor, sizes: Tensor) -> Tensor:
    return left.new_empty(len(sizes), left.shape[1], right.shape[1])


@torch.library.custom_op("treadle::expert_weight_gradient", mutates_args=())
def _weight_gradient(left: Tensor, right: Tensor, sizes: Tensor) -> Tensor:
    _kernels().outer_matmul(sizes, left, right, stack := _new_stack(left, right, sizes), add=False)
    return stack


@_activate.register_fake
def _(x: Tensor, _weights: Tensor, up: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), up.shape[1] // 2), x.new_empty(len(x), up.shape[1])


@_inner_gradient.register_fake
def _(_dy: Tensor, weights: Tensor, _down: Tensor, kept: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return kept.new_empty(kept.shape), weights.new_empty(weights.shape)


_project.register_fake(lambda values, down, *_: values.new_empty(len(values), down.shape[1]))
_input_gradient.register_fake(lambda _inner, _up, x, *_: x.new_empty(x.shape))
_weight_gradient.register_fake(_new_stack)
