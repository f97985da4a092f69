"""What is done to each block on any layout: recomputation and compilation."""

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
    return create_selective_checkpoint_contexts(_selective_policy)


def _selective_policy(_context: object, op: Any, *_: Any, **__: Any) -> CheckpointPolicy:
    is_custom_matmul = str(op).endswith("_matmul.default")  # Such as an adapted layer's.
    if op in _DEAR_TO_RECOMPUTE or is_custom_matmul:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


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
