"""The divergence of a student from a teacher, without ever holding all the logits of either.

For a token with weight w, student's logits z, teacher's logits y and temperature T:

    distributions   q = softmax(z / T),  p = softmax(y / T)
    loss            w T^2 sum(p (log p - log q))
    gradients       dz = w T (q - p),  dh = dz W,  dW = outer(dz, h),  db = dz

The factor T^2 keeps the gradient's size as T changes. Tokens are taken a chunk at a time, and the
forward pass works out a chunk's gradients while it has its logits. A head's cap applies before
the temperature, and multiplies dz by its slope, as in the cross-entropy.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from treadle.nn import Head, accumulate_product

_LOGITS_AT_ONCE = {"cuda": 2**26, "cpu": 2**22}
"""Four tensors of this many fp32 values are alive at a time: 1 GiB on a GPU."""


def divergence(
    student: Head,
    hidden: Tensor,
    teacher: Head,
    taught: Tensor,
    weights: Tensor,
    temperature: float,
) -> Tensor:
    """The summed loss over tokens. `hidden` and `taught` are (tokens, each one's width)."""
    total: Tensor = _Divergence.apply(  # type: ignore[no-untyped-call]
        student.transform(hidden), student.weight, student.bias, student,
        teacher.transform(taught), teacher, weights, temperature, torch.is_grad_enabled(),
    )  # fmt: skip
    return total


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        student: Head,
        taught: Tensor,
        teacher: Head,
        weights: Tensor,
        temperature: float,
        training: bool,
    ) -> Tensor:
        _, valid = student.rows
        hidden_grad = torch.empty_like(hidden) if training else None
        weight_grad, bias_grad = (
            torch.zeros_like(each, dtype=torch.float32)
            if training and each is not None and each.requires_grad
            else None
            for each in (weight, bias)
        )
        # Each rank of a split is given 1 / ranks of the loss's gradient, but is the only one to
        # backpropagate through its rows.
        ranks = student.split.group.size() if student.split else 1
        chunk_size = max(1, _LOGITS_AT_ONCE[hidden.device.type] * ranks // student.vocab_size)
        total = weights.new_zeros(())
        for first in range(0, len(hidden), chunk_size):
            chunk = slice(first, first + chunk_size)
            logits = _logits(student, hidden[chunk])
            slopes = 1 - (logits / student.cap).square() if student.cap else None
            log_q = _log_softmax(student, logits, temperature)
            log_p = _log_softmax(teacher, _logits(teacher, taught[chunk]), temperature)
            p = log_p.exp()
            total += temperature**2 * (log_p.sub_(log_q).mul_(p).sum(1) * weights[chunk]).sum()
            if hidden_grad is None:
                continue
            factors = (temperature * ranks) * weights[chunk, None]
            if slopes is not None:
                factors = slopes.mul_(factors)
            logit_grad = log_q.exp_().sub_(p).mul_(factors).to(hidden.dtype)
            hidden_grad[chunk] = logit_grad @ weight[:valid]
            if weight_grad is not None:
                accumulate_product(weight_grad[:valid], logit_grad.T, hidden[chunk])
            if bias_grad is not None:
                bias_grad[:valid] += logit_grad.float().sum(0)
        if student.split:
            dist.all_reduce(total, group=student.split.group)
        ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if grad is None else grad * upstream for grad in ctx.saved_tensors]
        return (*gradients, None, None, None, None, None, None)


def _logits(head: Head, hidden: Tensor) -> Tensor:
    """For this rank's rows of the vocabulary."""
    logits = functional.linear(hidden, head.weight, head.bias)[:, : head.rows[1]].float()
    return logits.div_(head.cap).tanh_().mul_(head.cap) if head.cap else logits


def _log_softmax(head: Head, logits: Tensor, temperature: float) -> Tensor:
    """Overwrites this rank's `logits`, and normalises them over the whole vocabulary."""
    logits = logits.div_(temperature).contiguous()
    log_sums = logits.logsumexp(1)
    if head.split:
        by_rank = [torch.empty_like(log_sums) for _ in range(head.split.group.size())]
        dist.all_gather(by_rank, log_sums, group=head.split.group)
        log_sums = torch.stack(by_rank).logsumexp(0)
    return logits.sub_(log_sums[:, None])
