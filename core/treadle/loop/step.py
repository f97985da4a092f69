"""One optimizer step. Its results stay on the device: nothing here waits for the GPU."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.contracts.optimizer import Update
from treadle.loop.feed import Share
from treadle.loop.frozen_models import FrozenModels
from treadle.loop.state import TrainState
from treadle.loop.weights import derive_seed
from treadle.ranks.peers import Peers


@dataclass(frozen=True)
class StepResult:
    step: int
    samples: range
    lr: float
    loss: Tensor
    """The mean over the step's targets, on all ranks. NaN if the step was skipped."""
    grad_norm: Tensor
    means: Mapping[str, Tensor]
    """This rank's share of the mean of each other value from the model or the objective."""
    balance: Mapping[str, Tensor]
    """The balancer's figures, which all ranks have alike."""


class Stepper:
    def __init__(self, state: TrainState, peers: Peers, frozen: FrozenModels) -> None:
        self._state, self._peers, self._frozen = state, peers, frozen
        self._has_diverged = torch.zeros((), dtype=torch.bool, device=peers.fabric.device)

    def step(self, share: Share) -> StepResult:
        state, plan, engine = self._state, self._state.plan, self._state.engine
        seed_generators(plan.run.seed, state.step, self._peers)
        per_target, per_sequence = 1 / (share.targets or 1), 1 / len(share.samples)
        scales = {"target_scale": per_target, "sequence_scale": per_sequence}
        batches = self._frozen.annotate([batch.replace(**scales) for batch in share.batches])
        totals = dict(engine.forward_backward(batches))
        gradients, balance = engine.gradients(), self._balance(totals)

        loss, norm = self._sum_over_ranks(totals.pop("loss"), gradients)
        # Once a step isn't finite, it and all later ones are skipped until the host notices.
        self._has_diverged = skip = self._has_diverged | ~_is_finite(loss) | ~_is_finite(norm**2)
        divisor = torch.where(skip, 1.0, _clipping_divisor(norm, plan.train.clip))

        device = next(iter(gradients.values())).device  # The host, if the strategy offloads.
        lr = plan.optimizer.lr * plan.schedule.factor(state.step, state.steps)
        update = Update(
            step=state.step,
            lr=lr,
            gradients=gradients,
            divisor=divisor.to(device),
            skip=skip.float().to(device),
            copies=engine.working_copies(),
        )
        state.updater.step(update)
        engine.weights_updated(update.copies.keys())
        mean_loss = torch.where(skip, torch.nan, loss * per_target)
        by_target = plan.objective.metric_names()
        means = {k: v * (per_target if k in by_target else per_sequence) for k, v in totals.items()}
        return StepResult(state.step, share.samples, lr, mean_loss, norm, means, balance)

    def _balance(self, totals: dict[str, Tensor]) -> Mapping[str, Tensor]:
        """Take the counts out of `totals`, and give the balancer their sums over all ranks."""
        if (balancer := self._state.plan.network.structure.balancer) is None:
            return {}
        sizes, device = balancer.sizes, self._peers.fabric.device
        zeros = torch.zeros(max(sizes.values()), dtype=torch.float64, device=device)
        own = [totals.pop(name, zeros[:size]).double() for name, size in sizes.items()]
        summed = self._peers.sum_on_device(torch.cat(own)).split(list(sizes.values()))
        buffers = {name: shard.local for name, shard in self._state.engine.buffers.items()}
        return balancer.after_step(dict(zip(sizes, summed, strict=True)), buffers)

    def _sum_over_ranks(
        self, loss: Tensor, gradients: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The step's summed loss, and the norm of its whole gradient."""
        shards = self._state.engine.parameters
        # Where ranks hold copies of one piece, only its owner counts it.
        squares = squared_norm(grad for name, grad in gradients.items() if shards[name].owner)
        squares = squares.to(self._peers.fabric.device, non_blocking=True)
        loss, squares = self._peers.sum_on_device(torch.stack([loss.double(), squares]))
        return loss, squares.sqrt().float()


def _clipping_divisor(norm: Tensor, clip: float | None) -> Tensor:
    """max(1, norm / clip): dividing the gradients by it brings their norm down to `clip`."""
    if not clip:
        return torch.ones_like(norm)
    return ((norm + 1e-6) / clip).clamp(min=1.0)


def _is_finite(value: Tensor) -> Tensor:
    return value.float().isfinite()


def squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    if not (filled := [tensor for tensor in tensors if tensor.numel()]):
        return torch.zeros((), dtype=torch.float64)
    # A CPU sums in order, which in fp32 would make the norm depend on the layout.
    dtype = torch.float32 if filled[0].is_cuda else torch.float64
    return torch.stack(torch._foreach_norm(filled, 2, dtype=dtype)).double().square().sum()


def seed_generators(run_seed: int, step: int, peers: Peers) -> None:
    """Randomness follows from the step, so a checkpoint needs no generator's state."""
    seed = derive_seed(run_seed, "step", step, peers.rank)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if peers.fabric.device.type == "cuda":
        torch.cuda.manual_seed(seed)
