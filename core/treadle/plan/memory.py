"""Estimates a rank's peak memory from the network's shapes. docs/performance.md has its errors."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from treadle.nn.loss import chunk_rows

if TYPE_CHECKING:
    from treadle.plan.plan import Plan

USABLE = 0.9
"""The share of a GPU to plan for. The rest is for CUDA, NCCL and the allocator's gaps."""
# Larger micro-batches are no faster.
_ENOUGH_TOKENS = {"cuda": 131_072, "cpu": 4096}
# What one more micro-batch costs, as the tokens that take as long.
_OVERHEAD_TOKENS = {"cuda": 1024, "cpu": 128}


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int
    """The larger of what the loss and what a block's backward pass need for a moment."""
    available: int
    """What a rank can count on."""
    checkpoint: int
    """The size of a whole checkpoint, over all ranks."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.workspace

    @property
    def fits(self) -> bool:
        return self.total <= self.available


def estimate(plan: Plan, micro_batch: int) -> Memory:
    network, layout, hardware = plan.network, plan.layout, plan.hardware
    blocks = [network.get_submodule(name) for name in network.structure.blocks]
    sizes = [sum(p.numel() for p in block.parameters()) / layout.tp for block in blocks]
    count = plan.parameter_count / (layout.tp * layout.stages)
    working = 4 if plan.precision == "fp32" else 2
    master = 2 if plan.optimizer.weight_precision == "bf16" else 4
    head = network.head_layer.weight
    rows, width = len(head) / layout.tp, head.shape[1]

    owned = 0 if layout.offload and hardware.kind == "cuda" else count / (layout.shards * layout.cp)
    weights, gradients = owned * master, owned * master
    tokens = micro_batch * plan.train.seq_len / layout.cp
    loss = min(tokens, chunk_rows(int(tokens), int(rows), hardware.kind)) * rows * working
    loss *= 1 if plan.compile and hardware.kind == "cuda" else 1 + 4 / working * (working == 2)
    if layout.gathers:
        # Outside the blocks weights stay gathered; two blocks are at a time.
        outside, block = count - sum(sizes) / layout.stages, max(sizes, default=0)
        weights += (count if layout.keeps_gathered else outside + 2 * block) * working
        gradients += rows * width * working + block * (working + 4)
        loss += rows * width * 4
    elif working != master:
        weights += count * working

    column = tokens * working / layout.tp
    stream = column * width
    saved = [column * saved_per_token(block, plan, plan.train.recompute) for block in blocks]
    kept = sum(saved) / layout.stages + 3 * stream
    # A block's backward pass brings back what wasn't kept. By then, two of the three streams
    # outside the blocks are gone.
    peaks = [column * _backward_per_token(block, plan) for block in blocks]
    backward = max(map(operator.sub, peaks, saved), default=0) - 2 * stream
    ranks_sharing = plan.shape[1] if hardware.kind == "cpu" else 1
    return Memory(
        weights=int(weights),
        gradients=int(gradients),
        optimizer=int(owned * plan.optimizer.state_bytes),
        activations=int(kept),
        workspace=int(max(loss + stream * layout.tp, backward)),
        available=int(hardware.memory * USABLE / ranks_sharing),
        checkpoint=int(plan.parameter_count * (master + plan.optimizer.state_bytes)),
    )


def saved_per_token(block: nn.Module, plan: Plan, recompute: str) -> float:
    """How many values a block keeps for its backward pass."""
    width = plan.network.head_layer.weight.shape[1]
    if recompute == "full":
        return width
    outputs, inputs = (sum(matrix.shape[axis] for matrix in _matrices(block)) for axis in (-2, -1))
    if recompute == "selective":  # With attention's output. Eagerly, the last matmul's is kept too.
        return outputs + width * (1 if plan.compile else 2)
    # A compiled block keeps about the inputs and outputs of its matmuls; an eager one, more.
    elements: float = outputs + inputs
    if plan.precision == "fp8" and any(isinstance(m, nn.Linear) for m in block.modules()):
        elements += width - inputs / 2  # Inputs take a byte, but attention keeps its output too.
    return max(width, elements if plan.compile else elements * 1.4)


def _backward_per_token(block: nn.Module, plan: Plan) -> float:
    """All of a block's activations, and the gradients in flight: compiled, its widest matmul's."""
    needed = saved_per_token(block, plan, "none")
    if not plan.compile:
        return 1.5 * needed
    return needed + max((matrix.shape[-2] for matrix in _matrices(block)), default=0)


def _matrices(block: nn.Module) -> list[Tensor]:
    linears = [module.weight for module in block.modules() if isinstance(module, nn.Linear)]
    return [*(linears or (p for p in block.parameters() if p.ndim >= 2))]


def best_micro_batch(plan: Plan) -> int:
    """The fastest micro-batch that should fit, weighing more passes against more padding."""
    tokens, kind = plan.train.seq_len / plan.layout.cp, plan.hardware.kind
    batch, enough = plan.rank_batch, max(1, _ENOUGH_TOKENS[kind] // tokens)
    sizes = {math.ceil(batch / parts) for parts in range(1, batch + 1)}

    def cost(size: int) -> tuple[float, int]:
        return math.ceil(batch / size) * (size * tokens + _OVERHEAD_TOKENS[kind]), size

    useful = sorted((size for size in sizes if size <= enough), key=cost)
    return next((size for size in useful if estimate(plan, size).fits), 1)
