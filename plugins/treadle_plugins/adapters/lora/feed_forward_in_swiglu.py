"""A SwiGLU feed-forward layer under LoRA, with the adapters' wide matmuls inside SwiGLU's kernels.

    z = x W₁ᵀ                        the frozen part of the gates and of what they gate
    h = swiglu(z + (x A₁ᵀ) B₁ᵀ)
    y = h W₂ᵀ + (h A₂ᵀ) B₂ᵀ

z and h are the widest tensors in a block. On their own, the thin matmuls and their gradients would
read or write them eight more times. `LoRALinear.forward` is the twin that tests compare this with.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle_plugins.adapters.lora import quantized
from treadle_plugins.adapters.lora.matmul import frozen_matmul, has_fp8_matmul

if TYPE_CHECKING:
    from treadle_plugins.adapters.lora.layer import LoRALinear

_TILE = 128
_KERNEL_RANKS = (16, 32, 64)


def suits(up: Any) -> bool:
    """The kernels run in compiled blocks, in bf16, and need Hopper's copy engine."""
    if not (up.weight.is_cuda and torch.compiler.is_compiling()):
        return False
    is_hopper = torch.cuda.get_device_capability(up.weight.device)[0] == 9
    fits = up.fused.sizes[0] % _TILE == 0 and up.rank <= _KERNEL_RANKS[-1]
    return bool(is_hopper and fits and up.lora_a_0.dtype == torch.bfloat16)


def gated_feed_forward(x: Tensor, up: LoRALinear, down: LoRALinear, gates: int) -> Tensor:
    """`up` yields by turns `gates` gates and what they gate."""
    spare = min(rank for rank in _KERNEL_RANKS if rank >= up.rank) - up.rank

    def pair(layer: LoRALinear, part: int) -> tuple[Tensor, Tensor]:
        a, b = getattr(layer, f"lora_a_{part}"), getattr(layer, f"lora_b_{part}")
        return functional.pad(a, (0, 0, 0, spare)), functional.pad(b * layer.scale, (0, spare))

    (a_gate, b_gate), (a_up, b_up), (a2, b2) = pair(up, 0), pair(up, 1), pair(down, 0)
    rows: Tensor = _FeedForward.apply(  # type: ignore[no-untyped-call]
        x.flatten(0, -2), torch.cat((a_gate, a_up)), torch.stack((b_gate, b_up)), a2, b2,
        up.weight, up.scales, down.weight, down.scales, up.kind, down.kind, gates,
    )  # fmt: skip
    return rows.view(x.shape)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a1: Tensor, b1: Tensor, a2: Tensor, b2: Tensor,
        w1: Tensor, scales1: Tensor | None, w2: Tensor, scales2: Tensor | None,
        kind1: str, kind2: str, gates: int,
    ) -> Tensor:  # fmt: skip
        low1 = x @ a1.T
        z, z_scales = _unscaled_matmul(x, w1, scales1, kind1, False)
        h, low2 = _swiglu(z, z_scales, low1, b1, a2, gates)
        ctx.save_for_backward(x, z, z_scales, low1, low2, a1, b1, a2, b2, w1, scales1, w2, scales2)
        ctx.kinds, ctx.gates = (kind1, kind2), gates
        return frozen_matmul(h, w2, scales2, kind2, False, low2, b2.T)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, z, z_scales, low1, low2, a1, b1, a2, b2, w1, scales1, w2, scales2 = ctx.saved_tensors
        kind1, kind2 = ctx.kinds
        u2 = dy @ b2
        dh, dh_scales = _unscaled_matmul(dy, w2, scales2, kind2, True)
        dz, u1, db1, da2 = _unswiglu(z, z_scales, dh, dh_scales, low1, u2, b1, a2, ctx.gates)
        dx = frozen_matmul(dz, w1, scales1, kind1, True, u1, a1)
        return dx, u1.T @ x, db1, da2, dy.T @ low2, None, None, None, None, None, None, None


@torch.library.custom_op("treadle::unscaled_matmul", mutates_args=())
def _unscaled_matmul(
    x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, backward: bool
) -> tuple[Tensor, Tensor]:
    """The product with the frozen weight, and what each of its rows must yet be multiplied by."""
    if scales is not None and has_fp8_matmul(x, weight, kind):
        from treadle_plugins.adapters.lora import fp8_kernels  # Needs Triton.

        return fp8_kernels.unscaled_product(x, weight, scales, backward)
    if scales is not None:
        weight = quantized.dequantize(kind, weight, scales, x.dtype)
    return x @ (weight if backward else weight.T), x.new_ones(len(x), dtype=torch.float32)


@_unscaled_matmul.register_fake
def _(
    x: Tensor, weight: Tensor, scales: Tensor | None, kind: str, backward: bool
) -> tuple[Tensor, Tensor]:
    product = frozen_matmul(x, weight, scales, kind, backward, None, None)
    return product, x.new_empty(len(x), dtype=torch.float32)


@torch.library.custom_op("treadle::lora_swiglu", mutates_args=())
def _swiglu(
    z: Tensor, z_scales: Tensor, low1: Tensor, b1: Tensor, a2: Tensor, gates: int
) -> tuple[Tensor, Tensor]:
    from treadle_plugins.adapters.lora import swiglu_kernels  # Needs Triton.

    return swiglu_kernels.forward(z, z_scales, low1, b1, a2, gates)


@_swiglu.register_fake
def _(
    z: Tensor, z_scales: Tensor, low1: Tensor, b1: Tensor, a2: Tensor, gates: int
) -> tuple[Tensor, Tensor]:
    return z.new_empty(len(z), a2.shape[1]), z.new_empty(len(z), len(a2))


@torch.library.custom_op("treadle::lora_unswiglu", mutates_args=())
def _unswiglu(
    z: Tensor, z_scales: Tensor, dh: Tensor, dh_scales: Tensor,
    low1: Tensor, u2: Tensor, b1: Tensor, a2: Tensor, gates: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    from treadle_plugins.adapters.lora import swiglu_kernels  # Needs Triton.

    return swiglu_kernels.backward(z, z_scales, dh, dh_scales, low1, u2, b1, a2, gates)


@_unswiglu.register_fake
def _(
    z: Tensor, z_scales: Tensor, dh: Tensor, dh_scales: Tensor,
    low1: Tensor, u2: Tensor, b1: Tensor, a2: Tensor, gates: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    return tuple(like.new_empty(like.shape) for like in (z, low1, b1, a2))
