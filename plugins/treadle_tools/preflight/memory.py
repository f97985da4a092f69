"""Estimates a rank's peak memory from the network's shapes. docs/performance.md has its errors.

    peak = weights + gradients + optimizer state + activations + workspace

Activations are what the forward pass keeps for the backward pass. Workspace is needed only for a
moment, by the loss or by one block's backward pass, so the larger of the two counts. With CUDA
graphs, both do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from treadle.nn import Experts
from treadle.nn.loss import chunk_rows
from treadle_tools.preflight.rank_parts import Part, parts, whole

if TYPE_CHECKING:
    from treadle.plan.plan import Plan

USABLE = 0.9
"""The share of a GPU to plan for. The rest is for CUDA, NCCL and the allocator's gaps."""
# Larger micro-batches are no faster.
_ENOUGH_TOKENS = {"cuda": 131_072, "cpu": 4096}
# What one more micro-batch costs, as the tokens that take as long.
_OVERHEAD_TOKENS = {"cuda": 1024, "cpu": 128}
_FP32 = 4


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int
    """What the loss or a block's backward pass needs for a moment."""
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
    """In a pipeline, for the rank that needs the most."""
    of_ranks = [_estimate(plan, part, micro_batch) for part in parts(plan, micro_batch)]
    return max(of_ranks, key=lambda memory: memory.total)


def _estimate(plan: Plan, part: Part, micro_batch: int) -> Memory:
    tokens = micro_batch * plan.train.seq_len / plan.layout.cp
    trained = plan.trained_count
    kept, backward = _activations(plan, part, tokens)
    loss = _loss(plan, tokens) if part.has_head else 0
    if plan.cuda_graphs:  # The graphs hold on to a block's workspace.
        loss += max(0, backward)
    ranks_sharing = plan.shape[1] if plan.hardware.kind == "cpu" else 1
    saved_frozen = 0 if plan.unsaved else _frozen_bytes(plan.network, plan)
    return Memory(
        weights=int(_weights(plan, part) + _frozen_models(plan)),
        gradients=int(_gradients(plan, part)),
        optimizer=int(_trained_here(plan, part) * plan.optimizer.state_bytes),
        activations=int(kept + _frozen_states(plan)),
        workspace=int(max(loss, backward, _frozen_pass(plan, tokens))),
        available=int(plan.hardware.memory * USABLE / ranks_sharing),
        checkpoint=int(trained * (_master(plan) + plan.optimizer.state_bytes) + saved_frozen),
    )


def _working(plan: Plan) -> int:
    """The bytes of a value that the network computes with."""
    return _FP32 if plan.precision == "fp32" else 2


def _master(plan: Plan) -> int:
    """The bytes of a weight that the optimizer updates, and of its gradient."""
    return 2 if plan.optimizer.weight_precision == "bf16" else _FP32


def _experts(module: nn.Module) -> list[Experts]:
    return [each for each in module.modules() if isinstance(each, Experts)]


def _run_here(count: Callable[[nn.Module], int], module: nn.Module, plan: Plan) -> float:
    """The part of `count` that a rank computes with: `ep` divides experts, and `tp` the rest."""
    experts = sum(map(count, _experts(module)))
    return (count(module) - experts) / plan.layout.tp + experts / plan.layout.ep


def _stored_here(count: Callable[[nn.Module], int], module: nn.Module, plan: Plan) -> float:
    """The part of `count` whose weights, gradients and optimizer state lie on one device."""
    layout = plan.layout
    if layout.offload and plan.hardware.kind == "cuda":
        return 0
    if layout.ep > 1:  # The experts too are spread over all of these ranks.
        return count(module) / (layout.shards * layout.tp)
    return _run_here(count, module, plan) / (layout.shards * layout.cp)


def _trained(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad)


def _frozen_bytes(module: nn.Module, plan: Plan) -> int:
    """Frozen weights are held once: in the working type or, if they are quantised, as they are."""
    frozen = [p for p in module.parameters() if not p.requires_grad]
    return sum(p.numel() * _working(plan) if p.is_floating_point() else p.nbytes for p in frozen)


def _working_bytes(module: nn.Module, plan: Plan) -> float:
    """All the weights with which a rank runs `module`."""
    frozen = _run_here(partial(_frozen_bytes, plan=plan), module, plan)
    return _run_here(_trained, module, plan) * _working(plan) + frozen


def _trained_here(plan: Plan, part: Part) -> float:
    """How many of the weights that train one device stores."""
    return _stored_here(_trained, part.module, plan)


def _weights(plan: Plan, part: Part) -> float:
    """The stored weights, and the copies that the network runs with."""
    copies = 0.0
    if plan.layout.gathers:
        # Weights outside the blocks stay gathered. So do the running block's and the next one's.
        blocks = [_working_bytes(block, plan) for block in part.blocks]
        copies = _working_bytes(part.module, plan)
        if not plan.layout.keeps_gathered:
            copies += 2 * max(blocks, default=0) - sum(blocks)
    elif _working(plan) != _master(plan):
        copies = _run_here(_trained, part.module, plan) * _working(plan)
    if plan.layout.keeps_casts:
        layers = (m for block in part.blocks for m in block.modules() if type(m) is nn.Linear)
        copies += 2 * sum(layer.weight.numel() for layer in layers)
    frozen = _stored_here(partial(_frozen_bytes, plan=plan), part.module, plan)
    return _trained_here(plan, part) * _master(plan) + frozen + copies


def _frozen_models(plan: Plan) -> float:
    """The weights that the objective consults: other models', and this one's starting values."""
    others = sum(_weights(other, whole(other)) for other in plan.frozen_plans.values())
    if not plan.keeps_start:
        return others
    return others + _trained_here(plan, whole(plan)) * _master(plan)


def _frozen_states(plan: Plan) -> float:
    """Other models' hidden states, which are kept for all of a step's micro-batches."""
    widths = [other.network.head_layer.in_features for other in plan.frozen_plans.values()]
    return sum(widths) * plan.rank_batch * plan.train.seq_len / plan.layout.cp * _working(plan)


def _frozen_pass(plan: Plan, tokens: float) -> float:
    """The most that one block of another model needs, or the two models' logits side by side."""
    needs = [0.0]
    for other in plan.frozen_plans.values():
        blocks = whole(other).blocks
        values = max((saved_per_token(block, other, "none") for block in blocks), default=0)
        needs += [values * tokens * _working(plan), _loss(plan, tokens) + _loss(other, tokens)]
    return max(needs)


def _gradients(plan: Plan, part: Part) -> float:
    """The stored gradients and, if they are sharded, the whole ones that wait to be summed."""
    stored, blocks = _trained_here(plan, part) * _master(plan), part.blocks
    if not plan.layout.gathers:
        return stored + _passing_gradients(plan, blocks)
    head = _run_here(_trained, plan.network.head_layer, plan) if part.has_head else 0
    largest = max((_run_here(_trained, block, plan) for block in blocks), default=0)
    if plan.layout.keeps_gradients:  # The last pass frees each block's as it makes the stored ones.
        whole_gradients = _run_here(_trained, part.module, plan) * _FP32
        return whole_gradients + largest * _FP32 + _passing_gradients(plan, blocks)
    return stored + head * _working(plan) + largest * (_working(plan) + _FP32)


def _passing_gradients(plan: Plan, blocks: Sequence[nn.Module]) -> float:
    """Without their kernels, a block's experts get a gradient of their own, which is then added."""
    on_hopper = plan.hardware.kind == "cuda" and plan.hardware.capability[0] == 9
    tuned = plan.compile and _working(plan) == 2 and plan.train.recompute != "selective"

    def unfused(block: nn.Module) -> float:
        experts = _experts(block)
        return sum(_trained(e) for e in experts if not (on_hopper and tuned and e.uses_fusion))

    return max(map(unfused, blocks), default=0) / plan.layout.ep * _working(plan)


def _loss(plan: Plan, tokens: float) -> float:
    """One chunk of logits, the gradient of the hidden states, and perhaps that of the head."""
    head, working = plan.network.head_layer.weight, _working(plan)
    rows, width = len(head) / plan.layout.tp, head.shape[1]
    logits = min(tokens, chunk_rows(int(tokens), int(rows), plan.hardware.kind)) * rows
    needed = (logits + tokens * width) * working
    has_kernels = plan.compile and plan.hardware.kind == "cuda"
    if working != _FP32 and not has_kernels:  # The softmax then works on a copy in fp32.
        needed += logits * _FP32
    if plan.layout.gathers and not plan.layout.keeps_gradients and head.requires_grad:
        # It can't be added straight to a shard.
        needed += rows * width * _FP32
    if plan.network.structure.head_weight:  # The matrix that it makes, and that one's gradient.
        needed += rows * width * (2 * working + _FP32)
    return needed


def _activations(plan: Plan, part: Part, tokens: float) -> tuple[float, float]:
    """What the forward pass keeps, and the most that a block's backward pass needs on top."""
    blocks, value_bytes = part.blocks, tokens * _working(plan)
    saved = [value_bytes * saved_per_token(block, plan, plan.train.recompute) for block in blocks]
    peaks = [value_bytes * _backward_per_token(block, plan) for block in blocks]
    # Three sets of hidden states lie outside the blocks. When backward reaches one, two are gone.
    hidden = value_bytes * plan.network.head_layer.weight.shape[1] / plan.layout.tp
    brought_back = max((peak - kept for peak, kept in zip(peaks, saved, strict=True)), default=0)
    return sum(saved) * part.in_flight + (3 + part.buffers) * hidden, brought_back - 2 * hidden


def saved_per_token(block: nn.Module, plan: Plan, recompute: str) -> float:
    """How many values a rank keeps for a block's backward pass.

    full        the block's input
    selective   the outputs of its matmuls and of attention
    none        the inputs and outputs of its matmuls; uncompiled, 40% more

    Tensor parallelism divides them all, except the gathered inputs of column-wise layers.
    """
    width, tp = plan.network.head_layer.weight.shape[1], plan.layout.tp
    shapes = _matrix_shapes(block)
    outputs, inputs = sum(rows for rows, _ in shapes), sum(columns for _, columns in shapes)
    if recompute == "full":
        return width / tp
    routed = sum(_saved_by_experts(each, plan, recompute) for each in _experts(block))
    if recompute == "selective":  # Uncompiled, the last matmul's output is kept too.
        return (outputs + (width if plan.compile else 2 * width) + routed) / tp
    values: float = outputs + inputs
    gathered: float = _gathered_inputs(block, plan) * (1 - 1 / tp)
    if plan.precision == "fp8" and any(type(m) is nn.Linear for m in block.modules()):
        values += width - inputs / 2  # Inputs take a byte, but attention keeps its output too.
        gathered /= 2
    if not plan.compile:
        values *= 1.4
    return (max(width, values) + routed) / tp + gathered


def _saved_by_experts(experts: Experts, plan: Plan, recompute: str) -> float:
    """The values kept for a token by its active experts and by their router, which works in fp32.

    The experts' answers are only summed, so backward doesn't need them.
    """
    width, fp32 = plan.network.head_layer.weight.shape[1], _FP32 / _working(plan)
    shapes = [p.shape[1:] for p in experts.parameters() if p.ndim == 3]
    outputs, inputs = sum(rows for rows, _ in shapes), sum(columns for _, columns in shapes)
    if recompute == "selective":
        kept = outputs - width if plan.compile else outputs
        return experts.active * kept + experts.count * fp32
    inner: float = outputs - width + inputs - width
    if not plan.compile or plan.layout.ep > 1:  # Uncompiled, the activation's steps are kept too.
        inner *= 5 / 3
    return experts.active * (width + inner) + width + (width + 2 * experts.count) * fp32


def _gathered_inputs(block: nn.Module, plan: Plan) -> int:
    """The summed input widths of the layers that tensor parallelism gives the whole sequence."""
    if plan.layout.tp == 1:
        return 0
    structure = plan.network.structure
    prefix = next(name for name in structure.blocks if plan.network.get_submodule(name) is block)
    return sum(
        layer.in_features
        for name, layer in block.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear) and structure.match(structure.tp, name) == "colwise"
    )


def _backward_per_token(block: nn.Module, plan: Plan) -> float:
    """All of a block's activations, and the gradients in flight: compiled, its widest matmul's."""
    needed = saved_per_token(block, plan, "none")
    if not plan.compile:
        return 1.5 * needed
    widths = [rows for rows, _ in _matrix_shapes(block)]
    for experts in _experts(block):  # The gradients on both sides of a grouped matmul.
        widths += [experts.active * sum(p.shape[1:]) for p in experts.parameters()]
    return needed + max(widths, default=0) / plan.layout.tp


def _matrix_shapes(block: nn.Module) -> list[tuple[int, int]]:
    """The outputs and inputs of each matmul but the experts'. A quantised weight wouldn't tell."""
    layers = [module for module in block.modules() if isinstance(module, nn.Linear)]
    if layers or _experts(block):
        return [(layer.out_features, layer.in_features) for layer in layers]
    return [(p.shape[-2], p.shape[-1]) for p in block.parameters() if p.ndim >= 2]


def best_micro_batch(plan: Plan) -> int:
    """The fastest micro-batch that should fit, weighing more passes against more padding.

    A pipeline also idles for (ranks - 1) / interleave passes, and needs one for each of its ranks.
    """
    layout, kind = plan.layout, plan.hardware.kind
    tokens = plan.train.seq_len / layout.cp
    batch, enough = plan.rank_batch, max(1, _ENOUGH_TOKENS[kind] // tokens)
    sizes = {math.ceil(batch / count) for count in range(1, batch + 1)}
    sizes = {size for size in sizes if math.ceil(batch / size) >= layout.stages}

    def cost(size: int) -> tuple[float, int]:
        passes = layout.passes(math.ceil(batch / size)) + (layout.stages - 1) / layout.interleave
        return passes * (size * tokens + _OVERHEAD_TOKENS[kind]), size

    useful = sorted((size for size in sizes if size <= enough), key=cost)
    return next((size for size in useful if estimate(plan, size).fits), 1)
