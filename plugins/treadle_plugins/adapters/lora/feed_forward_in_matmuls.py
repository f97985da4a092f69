"""A SwiGLU feed-forward layer under LoRA, with SwiGLU and the adapters inside the frozen matmuls.

    forward    z = [x, x A₁ᵀ] [W₁, B₁]ᵀ       h = swiglu(z)      y = h W₂ᵀ + (h A₂ᵀ) B₂ᵀ
    backward   dh = [dy, dy B₂] [W₂; A₂]      dz = unswiglu(dh)  dx = dz W₁ + (dz B₁) A₁

The brackets join matrices along the summed dimension, so an adapter costs the kernel one more step.
It needs Hopper, and bf16 matmuls. `LoRALinear.forward` is the twin that tests compare this with.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle_plugins.adapters.lora import quantized
from treadle_plugins.adapters.lora.matmul import frozen_matmul

if TYPE_CHECKING:
    from treadle_plugins.adapters.lora.layer import LoRALinear

_STEP = 64
"""How much of the summed dimension the kernels take at a time."""


def suits(up: LoRALinear, down: LoRALinear) -> bool:
    """What these kernels need beyond what those of feed_forward_in_swiglu.py do."""
    whole_tiles = up.in_features % _STEP == 0 and down.in_features % 256 == 0
    in_bf16 = "fp8" not in (up.kind, down.kind)
    return whole_tiles and in_bf16 and 2 * up.rank <= _STEP


def gated_feed_forward(x: Tensor, up: LoRALinear, down: LoRALinear, gates: int) -> Tensor:
    rows: Tensor = _FeedForward.apply(  # type: ignore[no-untyped-call]
        x.flatten(0, -2), *up.joined(up._parameters), *down.joined(down._parameters),
        up.weight, up.scales, down.weight, down.scales, down.kind, gates,
    )  # fmt: skip
    return rows.view(x.shape)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a1: Tensor, b1: Tensor, a2: Tensor, b2: Tensor,
        w1: Tensor, scales1: Tensor | None, w2: Tensor, scales2: Tensor | None,
        kind2: str, gates: int,
    ) -> Tensor:  # fmt: skip
        low1 = x @ a1.T
        h, z = _swiglu_matmul(x, w1, scales1, _widened(low1), _widened(b1), gates)
        low2 = h @ a2.T
        ctx.save_for_backward(x, z, h, low1, low2, a1, b1, a2, b2, w1, scales1, w2, scales2)
        ctx.gates = gates
        return frozen_matmul(h, w2, scales2, kind2, False, low2, b2.T)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, z, h, low1, low2, a1, b1, a2, b2, w1, scales1, w2, scales2 = ctx.saved_tensors
        u2 = dy @ b2
        db2 = dy.T @ low2
        dz = _unswiglu_matmul(dy, w2, scales2, _widened(u2), _widened(a2.T).T, z, ctx.gates)
        u1, db1 = _thin_gradients(dz, b1, low1)
        dx = frozen_matmul(dz, w1, scales1, "bf16" if scales1 is None else "nf4", True, u1, a1)
        return dx, u1.T @ x, db1, u2.T @ h, db2, None, None, None, None, None, None


def _widened(thin: Tensor) -> Tensor:
    return functional.pad(thin, (0, _STEP - thin.shape[1]))


def _in_bf16(weight: Tensor, scales: Tensor | None) -> Tensor:
    return weight if scales is None else quantized.dequantize("nf4", weight, scales, torch.bfloat16)


def _new_activations(x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), len(weight) // 2), x.new_empty(len(x), len(weight))


# Selective recomputation keeps the results of an op named `*_matmul`, and these are too large.
@torch.library.custom_op("treadle::lora_activate", mutates_args=())
def _swiglu_matmul(
    x: Tensor, w1: Tensor, scales: Tensor | None, low1: Tensor, b1: Tensor, gates: int
) -> tuple[Tensor, Tensor]:
    from treadle_plugins.models.kernels.feed_forward_kernels import swiglu_matmul  # Needs Triton.

    h, z = _new_activations(x, w1)
    swiglu_matmul(x, _in_bf16(w1, scales), gates, h, z, added=(low1, b1))
    return h, z


@torch.library.custom_op("treadle::lora_unswiglu_matmul", mutates_args=())
def _unswiglu_matmul(
    dy: Tensor, w2: Tensor, scales: Tensor | None, u2: Tensor, a2: Tensor, z: Tensor, gates: int
) -> Tensor:
    from treadle_plugins.models.kernels.feed_forward_kernels import unswiglu_matmul

    dz = z.new_empty(z.shape)
    unswiglu_matmul(dy, _in_bf16(w2, scales), gates, z, dz, added=(u2, a2))
    return dz


@torch.library.custom_op("treadle::lora_thin_gradients", mutates_args=())
def _thin_gradients(dz: Tensor, b: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
    from treadle_plugins.adapters.lora import thin_kernel  # Needs Triton.

    return thin_kernel.gradients(dz, b, low)


_swiglu_matmul.register_fake(_new_activations)
_unswiglu_matmul.register_fake(lambda _dy, _w2, _scales, _u2, _a2, z, _gates: z.new_empty(z.shape))
_thin_gradients.register_fake(lambda _dz, b, low: (low.new_empty(low.shape), b.new_empty(b.shape)))
