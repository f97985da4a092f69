"""The network and its loss as one module, so that a strategy which shards it has the head whole."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from treadle.contracts.objective import Objective
from treadle.nn.batch import Batch
from treadle.nn.loss import Head, VocabularySplit
from treadle.nn.network import Network, Output


class Root(nn.Module):
    """What a strategy is given. The attributes below are for it to set."""

    def __init__(self, network: Network, objective: Objective, vocab_size: int) -> None:
        super().__init__()
        self.network, self.objective, self.vocab_size = network, objective, vocab_size
        self.split: VocabularySplit | None = None
        """Set if the head is divided. All ranks of its group must then get the same `hidden`."""
        self.gather: Callable[[Tensor], Tensor] = lambda hidden: hidden
        """Applied to the network's hidden states."""
        self.sequence_parts = 1
        """The number of ranks that each report auxiliary values for a part of one sequence."""
        self.kernels = False
        """Whether Triton kernels may be used."""
        self.head_gradient: Tensor | None = None
        """Set to have the head's weight gradient added here, and not passed through autograd."""
        self.head_class: type[Head] = Head
        """What the objective is given. A subclass can do the head's matmuls in its own way."""
        self.instead_of_loss: Callable[[Head, Tensor, Batch], None] | None = None
        """Set by the loop, for a pass that only reads the hidden states."""

    def forward(
        self, batch: Batch, read: Callable[[Head, Tensor], Tensor] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """This rank's share of the step's loss, to call `backward` on, and of the batch's totals.

        The totals are the objective's, summed over targets, and each auxiliary value, summed over
        sequences. With `read`, the first result is instead `read(head, hidden)`.
        """
        return self.score(self.network(batch), batch, read)

    def score(
        self, output: Output, batch: Batch, read: Callable[[Head, Tensor], Tensor] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The part of `forward` that follows the network."""
        hidden = self.gather(output.hidden)
        copies = self.split.group.size() if self.split else 1
        scale = batch.target_scale / copies
        # An objective with a loss of its own may rescale it, so its gradient isn't known yet.
        kind = type(self.objective)
        known = kind.loss is Objective.loss and kind.terms is Objective.terms
        layer, make_weight = self.network.head_layer, self.network.structure.head_weight
        head = self.head_class(
            weight=make_weight(layer) if make_weight else layer.weight,
            bias=layer.bias,
            vocab_size=self.vocab_size,
            transform=self.network.before_head,
            cap=self.network.structure.logit_cap,
            split=self.split,
            kernels=self.kernels,
            sink=(self.head_gradient, scale) if known and self.head_gradient is not None else None,
        )
        if read is not None:
            return read(head, hidden), {}
        if self.instead_of_loss is not None:
            self.instead_of_loss(head, hidden, batch)
            return hidden.new_zeros(()), {}
        scored = _only_targets(hidden, batch) if known else (hidden, batch)
        loss, metrics = self.objective.terms(head, *scored)
        totals = {name: sum_.detach() / copies for name, sum_ in {"loss": loss, **metrics}.items()}
        return self.add_auxiliary(loss * scale, totals, output, batch)

    def add_auxiliary(
        self, share: Tensor, totals: dict[str, Tensor], output: Output, batch: Batch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Add the network's own losses and metrics to the results of `forward`."""
        for name, values in {**output.losses, **output.metrics}.items():
            if values.shape != batch.real.shape:
                raise ValueError(f"'{name}' must have one value a sequence, not {values.shape}")
            total = values.float().where(batch.real > 0, 0).sum() / self.sequence_parts
            totals[name] = total.detach()
            if name in output.losses:
                share = share + total * batch.sequence_scale
        if self.training:
            totals |= {name: counts.detach() for name, counts in output.counts.items()}
        return share, totals


def _only_targets(hidden: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
    """Where many tokens are no targets, as in chats, spare them their logits."""
    if batch.most_targets is None:
        return hidden, batch
    count = (batch.most_targets // 128 + 1) * 128  # Whole tiles, for the matmuls.
    if count > 0.9 * batch.weights.numel():
        return hidden, batch
    targets, weights = batch.targets.flatten(), batch.weights.flatten()
    kept = (weights == 0).byte().argsort(stable=True)[:count]
    chosen = hidden.flatten(0, 1).index_select(0, kept)
    return chosen, batch.replace(targets=targets[kept], weights=weights[kept])
