"""AdamW as one Triton kernel that also clips and writes the bf16 working weights.

Its twin is torch's fused AdamW, whose state it shares. That one writes the clipped gradients back
and leaves the copy to another pass: 38 bytes moved for each weight, against 30.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _adamw_kernel(  # type: ignore[no-untyped-def]
    weights, gradients, means, squares, copies, step, divisor, skip, count,
    lr, shrink, one_minus_beta1, one_minus_beta2, log_beta1, log_beta2, eps, BLOCK: tl.constexpr,
):  # fmt: skip
    if tl.load(skip) != 0:
        return
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = index < count
    gradient = tl.load(gradients + index, mask=live) / tl.load(divisor)
    mean, square = tl.load(means + index, mask=live), tl.load(squares + index, mask=live)
    mean += one_minus_beta1 * (gradient - mean)
    square += one_minus_beta2 * (gradient * gradient - square)
    steps = tl.load(step)
    spread = tl.sqrt(square / (1 - tl.exp(steps * log_beta2))) + eps
    rate = lr / (1 - tl.exp(steps * log_beta1))
    weight = tl.load(weights + index, mask=live) * shrink - rate * mean / spread
    tl.store(means + index, mean, mask=live)
    tl.store(squares + index, square, mask=live)
    tl.store(weights + index, weight, mask=live)
    tl.store(copies + index, weight, mask=live)


def step(
    weight: Tensor,
    gradient: Tensor,
    copy: Tensor,
    state: dict[str, Tensor],
    group: dict[str, Any],
    divisor: Tensor,
    skip: Tensor,
) -> None:
    """`state` and `group` are those of a `torch.optim.AdamW`."""
    if not state:
        state["step"] = weight.new_zeros(())
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
    state["step"] += 1
    lr, betas = float(group["lr"]), group["betas"]
    _adamw_kernel[(triton.cdiv(weight.numel(), _BLOCK),)](
        weight, gradient, state["exp_avg"], state["exp_avg_sq"], copy, state["step"], divisor, skip,
        weight.numel(), lr, 1.0 - lr * group["weight_decay"], *(1.0 - beta for beta in betas),
        *(math.log(beta or 1e-30) for beta in betas), group["eps"], _BLOCK, num_warps=8,
    )  # fmt: skip
