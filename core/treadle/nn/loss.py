"""The head and cross-entropy as one operation that never holds all the logits.

It takes a chunk of tokens at a time, and works out the gradients while it has their logits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.nn.functional import all_reduce
from torch.nn import functional


@dataclass(frozen=True)
class VocabularySplit:
    """The head's rows are divided over `group`, and this rank's begin at id `start`."""

    group: dist.ProcessGroup
    start: int


@dataclass(frozen=True, kw_only=True)
class Head:
    """The network's final projection, as an objective uses it on any layout."""

    weight: Tensor
    vocab_size: int
    """Rows from this id on are padding."""
    bias: Tensor | None = None
    transform: Callable[[Tensor], Tensor] = lambda hidden: hidden
    split: VocabularySplit | None = None
    kernels: bool = False
    """Whether to use the Triton kernel."""
    sink: tuple[Tensor, float] | None = None
    """The weight's gradient so far, to add to directly, and the gradient that the loss will get."""

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The sum of each position's loss times its weight. Pass all positions, or a selection."""
        hidden = self.transform(hidden).flatten(0, -2)
        loss: Tensor = _FusedLoss.apply(
            hidden, self.weight, self.bias, targets.flatten(), weights.flatten().float(), self,
            torch.is_grad_enabled(),
        )  # fmt: skip
        return loss

    def logits(self, hidden: Tensor) -> Tensor:
        """All `vocab_size` logits in fp32, for losses of your own."""
        start, valid = self.rows
        logits = functional.linear(self.transform(hidden), self.weight, self.bias)
        logits = logits[..., :valid].float()
        if self.split is None:
            return logits
        start = min(start, self.vocab_size)
        placed = functional.pad(logits, (start, self.vocab_size - start - valid))
        return all_reduce(placed, group=self.split.group)  # type: ignore[no-any-return]

    @property
    def rows(self) -> tuple[int, int]:
        """The id of this rank's first row, and how many of its rows aren't padding."""
        start = self.split.start if self.split else 0
        return start, max(0, min(len(self.weight), self.vocab_size - start))


def chunk_rows(vocabulary_rows: int, device_type: str) -> int:
    """Tokens in a chunk: on a GPU enough for fast matmuls, on a CPU few enough for its cache."""
    if device_type == "cuda":
        return 8192 if vocabulary_rows > 65_536 else 16_384
    return max(256, 2**21 // max(vocabulary_rows, 1))


def accumulate_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, without rounding the product to the factors' type."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        head: Head,
        training: bool,
    ) -> Tensor:
        # Each rank of a split backpropagates its share of one loss, through its own rows only.
        ranks = head.split.group.size() if head.split else 1
        wants_weight = training and weight.requires_grad
        weight_sum, scale = head.sink if head.sink and wants_weight else (None, 1.0)
        ctx.final = weight_sum is not None
        if wants_weight and weight_sum is None:
            weight_sum = torch.zeros_like(weight, dtype=torch.float32)
        bias_sum = torch.zeros_like(bias, dtype=torch.float32) if bias is not None else None
        hidden_grad = torch.empty_like(hidden, memory_format=torch.contiguous_format)
        losses, factors = torch.empty_like(weights), weights * (scale * ranks)
        start, valid = head.rows
        local_targets = targets - start
        # All ranks of a split must take the same chunks, though their rows differ.
        rows = chunk_rows(head.vocab_size // ranks, hidden.device.type)
        room = hidden.new_empty(min(rows, len(hidden)), len(weight))
        for first in range(0, len(hidden), rows):
            part = slice(first, first + rows)
            logits = torch.mm(hidden[part], weight.T, out=room[: len(hidden[part])])
            if bias is not None:
                logits += bias
            losses[part] = _to_gradient(logits, valid, local_targets[part], factors[part], head)
            if training:
                torch.mm(logits, weight, out=hidden_grad[part])
                if weight_sum is not None:
                    accumulate_product(weight_sum, logits.T, hidden[part])
                if bias_sum is not None:
                    bias_sum += logits.sum(0, dtype=torch.float32)
        if weight_sum is not None:
            weight_sum = None if ctx.final else weight_sum.to(weight.dtype)
        ctx.save_for_backward(hidden_grad, weight_sum, bias_sum)
        return torch.where(weights != 0, losses * weights, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors
        if not ctx.final:
            gradients = [None if grad is None else grad * upstream for grad in gradients]
        return (*gradients, None, None, None, None)


def _to_gradient(
    logits: Tensor, valid: int, targets: Tensor, factors: Tensor, head: Head
) -> Tensor:
    """Return each row's loss, and overwrite its logits with its gradient times its factor."""
    if head.kernels:
        from treadle.nn import loss_kernel

        if head.split is None:
            return loss_kernel.loss_and_gradient(logits, valid, targets, factors)
        statistics, gradient = loss_kernel.statistics, loss_kernel.gradient
    else:
        statistics, gradient = row_statistics, row_gradient
    log_total, chosen = statistics(logits, valid, targets)
    if head.split is not None:
        mine = torch.stack((log_total, chosen))
        parts = [torch.empty_like(mine) for _ in range(head.split.group.size())]
        dist.all_gather(parts, mine, group=head.split.group)
        log_totals, chosens = torch.stack(parts, dim=1)
        log_total, chosen = log_totals.logsumexp(0), chosens.sum(0)
    gradient(logits, valid, targets, factors, log_total)
    return log_total - chosen


def row_statistics(logits: Tensor, valid: int, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp, and its target's logit, or 0 if another rank has that."""
    here = (targets >= 0) & (targets < valid)
    chosen = logits.gather(1, (targets * here)[:, None])[:, 0].float()
    return logits[:, :valid].float().logsumexp(1), torch.where(here, chosen, 0.0)


def row_gradient(
    logits: Tensor, valid: int, targets: Tensor, factors: Tensor, log_total: Tensor
) -> None:
    here = (targets >= 0) & (targets < valid)
    gradient = logits.float().sub_(log_total[:, None]).exp_()
    gradient[:, valid:] = 0
    gradient.scatter_add_(1, (targets * here)[:, None], -here.float()[:, None])
    torch.mul(gradient, factors[:, None], out=logits)
