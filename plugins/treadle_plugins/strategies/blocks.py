"""What is done to each block on any layout: recomputation and compilation."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from treadle_plugins.strategies import backends

_aten = torch.ops.aten
_COSTLY_TO_RECOMPUTE = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten._scaled_mm.default,
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten.topk.default,  # Tokens must go to the experts whose matmuls were kept.
    torch.ops._c10d_functional.reduce_scatter_tensor.default,
]


def wrap(
    block: nn.Module, recompute: str, compiled: bool, kernels: bool = False, graphs: bool = False
) -> None:
    """Wraps `forward` itself, so that names don't change and FSDP2's hooks stay outside."""
    forward: Callable[..., Any] = block.forward
    if recompute != "none":
        forward = partial(_recomputing, forward, recompute == "selective")
    if compiled:
        ours = backends.inductor_with_cuda_graphs if graphs else backends.inductor
        forward = torch.compile(forward, dynamic=False, backend=ours if kernels else "inductor")
    block.forward = forward


def expect_shapes(count: int) -> None:
    """torch compiles 8 variants of a function, and runs any more uncompiled. Allow 8 a shape."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, 8 * count)


def _recomputing(forward: Callable[..., Any], selective: bool, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if selective:
        kwargs["context_fn"] = _keep_dear
    elif torch.compiler.is_compiling():
        kwargs["context_fn"] = _keep_nothing  # Left to itself, the compiler keeps matmuls' outputs.
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def hide_hooks_from_selection(module: nn.Module) -> None:
    """Selective recomputation pairs the two forward passes' operations by their order.

    FSDP2's hooks on a module inside a block don't do the same in both, so it mustn't see theirs.
    """
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            hooks[key] = partial(_unseen, hook)


def _unseen(hook: Callable[..., Any], *arguments: Any) -> Any:
    with _pop_mode_temporarily() if _get_current_dispatch_mode() else contextlib.nullcontext():
        return hook(*arguments)


def _keep_dear() -> Any:
    return create_selective_checkpoint_contexts(_selective_policy)


def _selective_policy(_context: object, op: Any, *_: Any, **__: Any) -> CheckpointPolicy:
    is_custom_matmul = str(op).endswith("_matmul.default")  # Such as an adapted layer's.
    if op in _COSTLY_TO_RECOMPUTE or is_custom_matmul:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


def _keep_nothing() -> Any:
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE)


def compiler_works(device: torch.device) -> bool:
    """Whether it does on every rank. Compiled and eager ranks would round differently."""
    problems = [_compiler_problem(device)]
    if dist.is_initialized():
        mine, problems = problems[0], [None] * dist.get_world_size()
        dist.all_gather_object(problems, mine)
    for rank, problem in enumerate(problems):
        if problem:
            where = f"on rank {rank}" if len(problems) > 1 else "here"
            logging.getLogger("treadle").warning(
                f"torch.compile doesn't work {where}, so training goes on uncompiled and slower: "
                f"{problem}"
            )
            return False
    return True


def _compiler_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    except Exception as error:
        return " ".join((str(error).strip() or type(error).__name__).splitlines()[:2])
    return None
