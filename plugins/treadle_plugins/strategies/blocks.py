"""What is done to each block on any layout: FP8, recomputation and compilation."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from treadle import import_extra

_aten = torch.ops.aten
_DEAR_TO_RECOMPUTE = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten._scaled_mm.default,
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops._c10d_functional.reduce_scatter_tensor.default,
]


def use_fp8(block: nn.Module, tp: int, emulate: bool = False) -> None:
    """Tensorwise-scaled FP8 matmuls for the layers whose pieces FP8 kernels can take."""
    float8 = import_extra("torchao.float8", "fp8", "train.precision: fp8")

    def fits(layer: nn.Module, _name: str) -> bool:
        return type(layer) is nn.Linear and all(n % (16 * tp) == 0 for n in layer.weight.shape)

    config = float8.Float8LinearConfig(emulate=emulate)
    float8.convert_to_float8_training(block, module_filter_fn=fits, config=config)


def wrap(block: nn.Module, recompute: str, compiled: bool) -> None:
    """Wraps `forward` itself, so that names don't change and FSDP2's hooks stay outside."""
    forward: Callable[..., Any] = block.forward
    if recompute != "none":
        forward = partial(_recomputing, forward, recompute == "selective")
    block.forward = torch.compile(forward, dynamic=False) if compiled else forward


def _recomputing(forward: Callable[..., Any], selective: bool, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if selective:
        kwargs["context_fn"] = _keep_dear
    elif torch.compiler.is_compiling():
        kwargs["context_fn"] = _keep_nothing  # Left to itself, the compiler keeps matmuls' outputs.
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _keep_dear() -> Any:
    return create_selective_checkpoint_contexts(_DEAR_TO_RECOMPUTE)


def _keep_nothing() -> Any:
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE)


def compiler_works(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        logging.getLogger("treadle").warning(
            f"torch.compile doesn't work here, so training goes on uncompiled and slower: {reason}"
        )
        return False
    return True
