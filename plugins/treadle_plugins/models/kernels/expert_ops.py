"""Sends each token to its experts and sums their answers. No token is dropped.

    y[t] = sum over j of weights[t, j] · expert[chosen[t, j]](x[t])

The pairs (t, j) are sorted by expert, so that one grouped matmul serves all experts. Every shape is
known beforehand and the experts' sizes stay on the device, so a block compiles whole, and the host
never waits. Both ways, rows are only read by index, never added to by index: a GPU's atomic adds
would sum in a different order each time, and a resumed run wouldn't repeat.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle.nn import Experts

_MOST_GROUPS = 1023
"""torch's limit for one grouped matmul."""


def mix(experts: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`x` is (tokens, width). `chosen` and `weights` are (tokens, active)."""
    in_order, order = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(in_order, torch.arange(experts.count + 1, device=x.device))
    pairs = torch.arange(len(order), device=x.device)
    places = torch.empty_like(order).scatter(0, order, pairs).view_as(chosen)
    tokens = order // chosen.shape[1]
    rows = _Spread.apply(x, tokens, places)  # type: ignore[no-untyped-call]
    answers = experts(rows, weights.flatten().gather(0, order), bounds[1:] - bounds[:-1])
    return _Collect.apply(answers, tokens, places)  # type: ignore[no-any-return, no-untyped-call]


class _Spread(torch.autograd.Function):
    """From tokens to rows. Row r is for token `tokens[r]`, and token t has the rows `places[t]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _spread(x, tokens, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        return _collect(gradient, places), None, None


class _Collect(torch.autograd.Function):
    """From rows to each token's sum. It and `_Spread` are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places)
        return _collect(rows, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _spread(gradient, *ctx.saved_tensors), None, None


def _spread(x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
    if x.is_cuda and torch.compiler.is_compiling():
        return _route(x, places, False)  # type: ignore[no-any-return]
    return x[tokens]


def _collect(rows: Tensor, places: Tensor) -> Tensor:
    if rows.is_cuda and torch.compiler.is_compiling():
        return _route(rows, places, True)  # type: ignore[no-any-return]
    return rows[places].sum(1)


def _new_routed(source: Tensor, places: Tensor, collect: bool) -> Tensor:
    return source.new_empty(places.shape[0] if collect else places.numel(), source.shape[1])


@torch.library.custom_op("treadle::route", mutates_args=())
def _route(source: Tensor, places: Tensor, collect: bool) -> Tensor:
    from treadle_plugins.models.kernels.routing_kernels import route  # Needs Triton.

    result = _new_routed(source, places, collect)
    route(*((result, source) if collect else (source, result)), places, collect)
    return result


_route.register_fake(_new_routed)


def wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in fp32. A GPU's bf16 matmul sums in fp32, so it need only not round."""
    if x.is_cuda and x.dtype == weight.dtype == torch.bfloat16:
        return _wide_matmul(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])  # type: ignore[no-any-return]
    return functional.linear(x.float(), weight.float())


@torch.library.custom_op("treadle::wide_matmul", mutates_args=())
def _wide_matmul(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def _wide_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = ctx.saved_tensors
    gradient = gradient.to(x.dtype)
    return gradient @ weight, gradient.T @ x


@torch.library.custom_op("treadle::grouped_matmul", mutates_args=())
def grouped_matmul(rows: Tensor, matrices: Tensor, sizes: Tensor) -> Tensor:
    """The next `sizes[i]` rows times `matrices[i]`, for each i. The sizes add up to all rows."""
    if _suits_grouped_mm(rows, matrices.shape[2], len(sizes)):
        return functional.grouped_mm(rows.contiguous(), matrices, offs=_ends(sizes))
    groups = rows.split(sizes.tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])


@torch.library.custom_op("treadle::grouped_outer", mutates_args=())
def _grouped_outer(left: Tensor, right: Tensor, sizes: Tensor) -> Tensor:
    """`left.T @ right` over each group of rows, stacked. A group without rows gives zeros."""
    if _suits_grouped_mm(left, right.shape[1], len(sizes)):
        stack = functional.grouped_mm(left.contiguous().T, right.contiguous(), offs=_ends(sizes))
        if not _zeroes_empty_groups(left.device):
            stack.masked_fill_(sizes[:, None, None] == 0, 0)
        return stack
    lefts, rights = left.split(sizes.tolist()), right.split(sizes.tolist())
    return torch.stack([a.T @ b for a, b in zip(lefts, rights, strict=True)])


def _suits_grouped_mm(rows: Tensor, outputs: int, groups: int) -> bool:
    """It needs rows of a multiple of 16 bytes. Otherwise, and on a CPU, a plain loop does it."""
    is_aligned = rows.shape[1] % 8 == 0 and outputs % 8 == 0
    fits = is_aligned and len(rows) > 0 and groups <= _MOST_GROUPS
    return fits and rows.dtype == torch.bfloat16 and _has_grouped_mm(rows.device)


def _has_grouped_mm(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _zeroes_empty_groups(device: torch.device) -> bool:
    """Hopper's kernel does. Blackwell's leaves whatever the memory held (pytorch issue 172439)."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device)[0] == 9


def _ends(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0, dtype=torch.int32)


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    rows, matrices, sizes = ctx.saved_tensors
    rows_need, matrices_need, _ = ctx.needs_input_grad
    return (
        grouped_matmul(gradient, matrices.mT, sizes) if rows_need else None,
        # Transposed, as the matrices are, so that the weight's gradient is contiguous.
        _grouped_outer(gradient, rows, sizes).mT if matrices_need else None,
        None,
    )


grouped_matmul.register_autograd(_backward, setup_context=_keep_inputs)
grouped_matmul.register_fake(lambda rows, stack, _: rows.new_empty(rows.shape[0], stack.shape[2]))
_grouped_outer.register_fake(lambda a, b, sizes: a.new_empty(len(sizes), a.shape[1], b.shape[1]))
_wide_matmul.register_autograd(_wide_backward, setup_context=_keep_inputs)
_wide_matmul.register_fake(lambda x, weight: x.new_empty(len(x), len(weight), dtype=torch.float32))
