"""The head's three matmuls in FP8, for `train.fp8_head`.

For hidden states h, targets t, the tokens' weights w and the head's matrix W:

    z = h W.T,   loss = w (logsumexp(z) - z[t]),   e = softmax(z) - onehot(t)
    dh = w (e W),   dW = e.T (w h)

e lies between -1 and 1, so its peak needs no search. As in the bf16 head, the forward pass works
out the gradients a chunk of tokens at a time. Validation and generation stay in bf16.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle.nn import Head
from treadle_plugins.strategies import fp8_ops
from treadle_plugins.strategies.fp8_ops import GRADIENTS, VALUES, multiply, scale_of

_CHUNK = 4096
"""The tokens whose logits are held at once."""
_SPAN = 16_384
"""The tokens in one matmul for dW, each of which ends with a pass over all of dW."""


class Fp8Head(Head):
    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        plain = self.bias is None and self.split is None and not self.cap
        aligned = all(size % 16 == 0 for size in self.weight.shape)
        if not (torch.is_grad_enabled() and plain and aligned and targets.numel()):
            return super().cross_entropy(hidden, targets, weights)
        hidden = self.transform(hidden).flatten(0, -2)
        targets, weights = targets.flatten(), weights.flatten().float()
        if missing := -len(hidden) % 16:  # FP8 matmuls take only multiples of 16.
            hidden = functional.pad(hidden, (0, 0, 0, missing))
            targets, weights = (functional.pad(each, (0, missing)) for each in (targets, weights))
        return _Loss.apply(hidden, self.weight, targets, weights, self)  # type: ignore[no-any-return, no-untyped-call]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, head: Head
    ) -> Tensor:
        weight_grad, upstream, ctx.uses_sink = None, 1.0, False
        if weight.requires_grad and head.sink is not None:
            (weight_grad, upstream), ctx.uses_sink = head.sink, True
        elif weight.requires_grad:
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)

        weight8, weight_transposed, weight_scale = _cast(weight, head.kernels)
        errors_scale = scale_of(torch.ones_like(weight_scale), GRADIENTS)
        losses, hidden_grads = [], []
        for first in range(0, len(hidden), _SPAN):
            span = slice(first, first + _SPAN)
            states, token_grads = hidden[span], weights[span, None] * upstream
            states8, _, states_scale = _cast(states, head.kernels)
            errors_transposed = hidden.new_empty(len(weight), len(states), dtype=GRADIENTS)
            for start in range(0, len(states), _CHUNK):
                chunk = slice(start, start + _CHUNK)
                factors = (states8[chunk], states_scale, weight8, weight_scale)
                chunk_losses, errors = _errors(
                    multiply(*factors, hidden.dtype, fast=True),
                    targets[span][chunk], errors_transposed[:, chunk], head,
                )  # fmt: skip
                losses.append(chunk_losses)
                factors = (errors, errors_scale, weight_transposed, weight_scale)
                hidden_grads.append(multiply(*factors, hidden.dtype).mul_(token_grads[chunk]))
                del errors, factors
            if weight_grad is not None:
                _, weighted, scale = _cast((states * token_grads).to(states.dtype), head.kernels)
                fp8_ops.add_product(weight_grad, errors_transposed, errors_scale, weighted, scale)
            del errors_transposed

        if weight_grad is None or ctx.uses_sink:
            ctx.save_for_backward(torch.cat(hidden_grads), None)
        else:
            ctx.save_for_backward(torch.cat(hidden_grads), weight_grad.to(weight.dtype))
        return torch.where(weights != 0, torch.cat(losses) * weights, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors
        if not ctx.uses_sink:
            gradients = [None if grad is None else grad * upstream for grad in gradients]
        return (*gradients, None, None, None)


def _cast(x: Tensor, kernels: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in FP8, its transpose and its scale."""
    if kernels:
        return fp8_ops.cast(x, None, VALUES, True)
    peak = fp8_ops.peak_of(x)
    straight = fp8_ops.plain_cast(x, peak, VALUES).contiguous()
    return straight, straight.T.contiguous(), scale_of(peak, VALUES)


def _errors(
    logits: Tensor, targets: Tensor, transposed: Tensor, head: Head
) -> tuple[Tensor, Tensor]:
    """Each token's unweighted loss, and e in FP8, whose transpose is written to `transposed`."""
    _, valid = head.rows
    targets = torch.where((targets >= 0) & (targets < valid), targets, 0)  # These have no weight.
    chosen = logits.gather(1, targets[:, None])[:, 0]
    if head.kernels:
        log_sums, errors = fp8_ops.kernels().softmax_errors(logits, targets, valid, transposed)
        return log_sums - chosen, errors
    wide = logits.float()
    wide[:, valid:] = -torch.inf
    log_sums = wide.logsumexp(1)
    wide.sub_(log_sums[:, None]).exp_()
    wide[torch.arange(len(wide), device=wide.device), targets] -= 1
    errors = fp8_ops.plain_cast(wide, wide.new_ones(()), GRADIENTS)
    transposed.copy_(errors.T)
    return log_sums - chosen, errors
