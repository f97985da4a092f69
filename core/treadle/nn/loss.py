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
    """Whether to use Triton kernels."""
    sink: tuple[Tensor, float] | None = None
    """The weight's gradient so far, to add to directly, and the gradient that the loss will get."""

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The sum of each position's loss times its weight. Pass all positions, or a selection."""
        hidden = self.transform(hidden).flatten(0, -2)
        loss: Tensor = _FusedLoss.apply(  # type: ignore[no-untyped-call]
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


def chunk_rows(tokens: int, vocabulary_rows: int, device_type: str) -> int:
    """Tokens in a chunk: on a GPU enough for fast matmuls, on a CPU few enough for its cache."""
    if device_type == "cuda":
        return 16_384 if tokens >= 32_768 and vocabulary_rows < 150_000 else 8192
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
        # All ranks of a split must take the same chunks, though their rows differ.
        rows = chunk_rows(len(hidden), head.vocab_size // ranks, hidden.device.type)
        room = hidden.new_empty(min(rows, len(hidden)), len(weight))
        for first in range(0, len(hidden), rows):
            part = slice(first, first + rows)
            logits = room[: len(hidden[part])]
            losses[part], totals = _fill_gradient(logits, hidden[part], targets[part], head)
            if training:
                scales = (factors[part] / totals)[:, None]
                torch.mm(logits, weight, out=hidden_grad[part]).mul_(scales)
                if weight_sum is not None:
                    scaled = torch.mul(hidden[part], scales, out=torch.empty_like(hidden[part]))
                    accumulate_product(weight_sum, logits.T, scaled)
                if bias_sum is not None:
                    accumulate_product(bias_sum[None], scales.T.to(logits.dtype), logits)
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


def _fill_gradient(
    logits: Tensor, hidden: Tensor, targets: Tensor, head: Head
) -> tuple[Tensor, Tensor]:
    """Fill each row with its loss's gradient times some number. Return losses and numbers.

    Dividing by that number after the matmuls, where tensors are small, saves a pass over this one.
    """
    start, valid = head.rows
    here = ((targets >= start) & (targets < start + valid))[:, None]
    column = (targets[:, None] - start) * here
    chosen, reference, total = _fill_powers(logits, hidden, column, head)
    chosen = torch.where(here[:, 0], chosen, 0.0)
    above = chosen - reference
    if head.split is None:
        losses = total.log() - above
    else:
        mine = torch.stack((reference + total.log(), chosen))
        parts = [torch.empty_like(mine) for _ in range(head.split.group.size())]
        dist.all_gather(parts, mine, group=head.split.group)
        log_totals, chosens = torch.stack(parts, dim=1)
        log_total = log_totals.logsumexp(0)
        losses = log_total - chosens.sum(0)
        # Past this limit, all of this rank's probabilities round to nothing either way.
        total = (log_total - reference).clamp(max=60).exp()
    at_target = (above.exp() - total)[:, None].to(logits.dtype)
    logits.scatter_(1, column, torch.where(here, at_target, logits.gather(1, column)))
    return losses, total


def _fill_powers(
    logits: Tensor, hidden: Tensor, column: Tensor, head: Head
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's logit at `column`, and what `exponentiate` returns."""
    valid, plain = head.rows[1], head.bias is None and head.split is None
    aligned = logits.dtype == torch.bfloat16 and all(size % 8 == 0 for size in head.weight.shape)
    if head.kernels and plain and aligned and torch.cuda.get_device_capability()[0] == 9:
        from treadle.nn import head_kernel

        return head_kernel.fill(logits, hidden, head.weight, column, valid)
    torch.mm(hidden, head.weight.T, out=logits)
    if head.bias is not None:
        logits += head.bias
    chosen = logits.gather(1, column).float()[:, 0]
    if head.kernels:
        from treadle.nn import loss_kernel

        return chosen, *loss_kernel.exponentiate(logits, valid)
    return chosen, *exponentiate(logits, valid)


def exponentiate(logits: Tensor, valid: int) -> tuple[Tensor, Tensor]:
    """Overwrite each row with exp(row - reference). Return the references and the rows' sums."""
    wide = logits.float()
    wide[:, valid:] = -torch.inf
    reference = wide.amax(1).clamp(min=-1e30)
    logits.copy_(wide.sub_(reference[:, None]).exp_())
    return reference, wide.sum(1)
