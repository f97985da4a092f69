"""The ways to hold a frozen matrix in fewer bits: as bytes of codes, and scales.

    fp8   a byte for each weight, in E4M3, and one scale for the matrix, which is a power of two
    nf4   half a byte for each weight, and a scale for each 64 in a row, both by bitsandbytes

Every scale is exact in bf16, so the base is the same in any `train.precision`.
"""

from typing import Any

import torch
from torch import Tensor

from treadle import import_extra

FP8 = torch.float8_e4m3fn
NF4_BLOCK = 64


def shapes(kind: str, outputs: int, inputs: int) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Those of a matrix's codes and scales, or None if it isn't quantised."""
    if kind == "fp8":
        return (outputs, inputs), (1,)
    if kind == "nf4" and inputs % NF4_BLOCK == 0:
        return (outputs, inputs // 2), (outputs, inputs // NF4_BLOCK)
    return None


def scales_of(kind: str, weight: Tensor) -> Tensor:
    if kind == "fp8":
        return power_of_two_scale(weight.abs().amax().float()).reshape(1)
    peaks: Tensor = weight.bfloat16().unflatten(1, (-1, NF4_BLOCK)).abs().amax(2)
    return peaks


def codes_of(kind: str, weight: Tensor) -> Tensor:
    if kind == "fp8":
        return (weight / scales_of(kind, weight).to(weight.dtype)).to(FP8).view(torch.uint8)
    rounded = weight.bfloat16().contiguous()
    codes: Tensor = _bitsandbytes().quantize_4bit(rounded, NF4_BLOCK, "nf4", torch.uint8)[0]
    return codes.view(len(weight), -1)


def dequantize(kind: str, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if kind == "fp8":
        return codes.view(FP8).to(dtype) * scales.to(dtype)
    shape = (len(codes), 2 * codes.shape[1])
    flat = codes.reshape(-1, 1), scales.float().flatten()
    return _bitsandbytes().dequantize_4bit(*flat, NF4_BLOCK, "nf4", shape, dtype)  # type: ignore[no-any-return]


def power_of_two_scale(peak: Tensor) -> Tensor:
    """What to divide by, so that `peak` lies in [128, 256) and so within E4M3's 448."""
    exponent = torch.frexp(peak.clamp(min=1e-30)).exponent
    return torch.ldexp(torch.ones_like(peak), exponent - 8)


def _bitsandbytes() -> Any:
    import_extra("bitsandbytes", "nf4", "model.adapter.base: nf4")
    return torch.ops.bitsandbytes
