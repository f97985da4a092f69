"""The head and the softmax cross-entropy as one operation that never holds all the logits.

For a token with hidden state h, target t and weight w, and a head with matrix W and bias b:

    logits      z = W h + b
    softmax     p = exp(z - r) / S,  where S = sum(exp(z - r)) and r is any reference value
    loss        w (log S + r - z[t])
    gradients   dz = w (p - onehot(t)),  dh = dz W,  dW = outer(dz, h),  db = dz

Tokens are taken a chunk at a time, and the forward pass works out a chunk's gradients while it has
its logits. One buffer holds z, then the powers exp(z - r), then S (p - onehot(t)). The factor w / S
that turns this into dz is applied to the matmuls' narrow side, which saves a pass over the buffer.

With a cap c, the logits are c tanh(z / c), and dz is multiplied by the slope 1 - tanh(z / c)^2.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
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
    cap: float | None = None
    """If set, each logit z becomes cap × tanh(z / cap)."""
    split: VocabularySplit | None = None
    kernels: bool = False
    """Whether to use Triton kernels."""
    sink: tuple[Tensor, float] | None = None
    """The weight's gradient so far, to add to directly, and the gradient that the loss will get.

    All gradients are then final after the forward pass, so the loss must get exactly that one.
    """

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The sum of each position's loss times its weight. Pass all positions, or a selection."""
        hidden = self.transform(hidden).flatten(0, -2)
        loss: Tensor = _FusedLoss.apply(  # type: ignore[no-untyped-call]
            hidden, self.weight, self.bias, targets.flatten(), weights.flatten().float(), self,
            torch.is_grad_enabled(),
        )  # fmt: skip
        return loss

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's log-probability in fp32, with gradients. Pass all positions, or some."""
        hidden = self.transform(hidden).flatten(0, -2)
        found: Tensor = _LogProbs.apply(  # type: ignore[no-untyped-call]
            hidden, self.weight, self.bias, targets.flatten(), replace(self, sink=None)
        )
        return found.view(targets.shape)

    def logits(self, hidden: Tensor) -> Tensor:
        """All `vocab_size` logits in fp32, for losses of your own."""
        start, valid = self.rows
        logits = functional.linear(self.transform(hidden), self.weight, self.bias)
        logits = logits[..., :valid].float()
        logits = self.cap * torch.tanh(logits / self.cap) if self.cap else logits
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
        hidden_grad = torch.empty_like(hidden, memory_format=torch.contiguous_format)
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        weight_grad, upstream, ctx.uses_sink = None, 1.0, False
        if training and weight.requires_grad:
            if head.sink is None:
                weight_grad = torch.zeros_like(weight, dtype=torch.float32)
            else:
                (weight_grad, upstream), ctx.uses_sink = head.sink, True

        # Each rank of a split is given 1 / ranks of the loss's gradient, but is the only one to
        # backpropagate through its rows. All must take the same chunks, though their rows differ.
        ranks = head.split.group.size() if head.split else 1
        token_grads = weights * (upstream * ranks)
        chunk_size = chunk_rows(len(hidden), head.vocab_size // ranks, hidden.device.type)
        buffer = hidden.new_empty(min(chunk_size, len(hidden)), len(weight))
        losses = torch.empty_like(weights)
        for first in range(0, len(hidden), chunk_size):
            chunk = slice(first, first + chunk_size)
            states = hidden[chunk]
            errors = buffer[: len(states)]
            losses[chunk], sums = _fill_errors(errors, states, targets[chunk], head)
            if not training:
                continue
            factors = (token_grads[chunk] / sums)[:, None]  # dz = factors * errors
            torch.mm(errors, weight, out=hidden_grad[chunk]).mul_(factors)
            if weight_grad is not None:
                scaled_states = torch.mul(states, factors, out=torch.empty_like(states))
                accumulate_product(weight_grad, errors.T, scaled_states)
            if bias_grad is not None:
                accumulate_product(bias_grad[None], factors.T.to(errors.dtype), errors)

        if weight_grad is None or ctx.uses_sink:
            ctx.save_for_backward(hidden_grad, None, bias_grad)
        else:
            ctx.save_for_backward(hidden_grad, weight_grad.to(weight.dtype), bias_grad)
        return torch.where(weights != 0, losses * weights, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors
        if not ctx.uses_sink:  # The sink told the forward pass what `upstream` would be.
            gradients = [None if grad is None else grad * upstream for grad in gradients]
        return (*gradients, None, None, None, None)


class _LogProbs(torch.autograd.Function):
    """Their gradient is that of the cross-entropy whose weights are minus the upstream gradient.

    So the backward pass is the fused loss, which makes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.head = head
        ranks = head.split.group.size() if head.split else 1
        chunk_size = chunk_rows(len(hidden), head.vocab_size // ranks, hidden.device.type)
        buffer = hidden.new_empty(min(chunk_size, len(hidden)), len(weight))
        losses = torch.empty_like(targets, dtype=torch.float32)
        for first in range(0, len(hidden), chunk_size):
            chunk = slice(first, first + chunk_size)
            errors = buffer[: len(hidden[chunk])]
            losses[chunk], _ = _fill_errors(errors, hidden[chunk], targets[chunk], head)
        return -losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, targets = ctx.saved_tensors
        needs = ctx.needs_input_grad
        leaves = [
            t if t is None else t.detach().requires_grad_(needs[i]) for i, t in enumerate(inputs)
        ]
        with torch.enable_grad():
            loss = _FusedLoss.apply(*leaves, targets, -upstream, ctx.head, True)  # type: ignore[no-untyped-call]
        loss.backward()
        return (*(None if leaf is None else leaf.grad for leaf in leaves), None, None)


def _fill_errors(out: Tensor, hidden: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """Fill each token's row of `out` with S (p - onehot(t)). Return its unweighted loss, and S."""
    start, valid = head.rows
    # Under a split, another rank may have the target's row. Column 0 then stands in, unused.
    has_target = (targets >= start) & (targets < start + valid)
    columns = torch.where(has_target, targets - start, 0)[:, None]
    slopes = torch.empty_like(out) if head.cap else None
    target_logits, references, sums = _fill_powers(out, slopes, hidden, columns, head)
    target_logits = torch.where(has_target, target_logits, 0.0)
    if head.split is None:
        losses = sums.log() - (target_logits - references)
    else:
        losses, sums = _join_split(target_logits, references, sums, head.split.group)
    at_target = ((target_logits - references).exp() - sums)[:, None].to(out.dtype)
    out.scatter_(1, columns, torch.where(has_target[:, None], at_target, out.gather(1, columns)))
    if slopes is not None:
        out *= slopes
    return losses, sums


def _join_split(
    target_logits: Tensor, references: Tensor, sums: Tensor, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """The losses, and S over the whole vocabulary with this rank's r, from each rank's own S."""
    local = torch.stack((references + sums.log(), target_logits))
    gathered = [torch.empty_like(local) for _ in range(group.size())]
    dist.all_gather(gathered, local, group=group)
    log_sums_by_rank, target_logits_by_rank = torch.stack(gathered, dim=1)
    log_sums = log_sums_by_rank.logsumexp(0)
    # Past the limit, all of this rank's probabilities round to nothing either way.
    whole_sums = (log_sums - references).clamp(max=60).exp()
    return log_sums - target_logits_by_rank.sum(0), whole_sums


def _fill_powers(
    out: Tensor, slopes: Tensor | None, hidden: Tensor, columns: Tensor, head: Head
) -> tuple[Tensor, Tensor, Tensor]:
    """Fill `out` with exp(z - r). Return each token's z at its column, its r and its S."""
    _, valid = head.rows
    aligned = out.dtype == torch.bfloat16 and all(size % 8 == 0 for size in head.weight.shape)
    on_hopper = head.kernels and torch.cuda.get_device_capability()[0] == 9
    if on_hopper and aligned and head.bias is None and head.split is None and not head.cap:
        from treadle.nn import head_kernel

        return head_kernel.fill(out, hidden, head.weight, columns, valid)
    torch.mm(hidden, head.weight.T, out=out)
    if head.bias is not None:
        out += head.bias
    if head.cap and slopes is not None:
        torch.square(out.div_(head.cap).tanh_(), out=slopes).neg_().add_(1)
        out *= head.cap
    target_logits = out.gather(1, columns).float()[:, 0]
    if head.kernels:
        from treadle.nn import loss_kernel

        return target_logits, *loss_kernel.exponentiate(out, valid)
    return target_logits, *exponentiate(out, valid)


def exponentiate(logits: Tensor, valid: int) -> tuple[Tensor, Tensor]:
    """Overwrite z with exp(z - r), and with 0 from column `valid` on. Return each row's r and S."""
    wide = logits.float()
    wide[:, valid:] = -torch.inf
    references = wide.amax(1).clamp(min=-1e30)
    logits.copy_(wide.sub_(references[:, None]).exp_())
    return references, wide.sum(1)
