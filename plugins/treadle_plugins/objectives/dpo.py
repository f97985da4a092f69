"""Direct preference optimization (Rafailov et al., 2023).

    reward   r(y) = beta (log p(y | prompt) - log p_start(y | prompt))
    loss     -log sigmoid(r(chosen) - r(rejected)), averaged over the step's pairs

Each log-probability is the sum over the reply's tokens, and p_start is the model that the run began
with. So the loss starts at ln 2.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from treadle import Codec, Example, Finding, Model, Objective, Refused, Sample, Window
from treadle_plugins.objectives.causal import next_token_example

if TYPE_CHECKING:
    from torch import Tensor

    from treadle import Plan
    from treadle.nn import Batch, Head

_NEEDS_PAIRS = "dpo needs a chosen and a rejected reply to each prompt, from every source."


@dataclass(kw_only=True)
class DPO(Objective):
    """Makes chosen replies likelier than rejected ones, relative to the run's starting model.

    It takes `data=pairs`. It logs `accuracy`, the share of pairs whose chosen reply has the higher
    reward (a tie counts half); `margin`, by how much; and `chosen_reward`.
    """

    beta: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.1
    """Larger values keep the model closer to where it started."""

    def check(self, plan: Plan) -> Iterator[Finding]:
        if plan.layout.cp > 1:
            message = "dpo needs each pair on one rank, but context parallelism divides sequences."
            yield Finding("error", "strategy.cp", message, "strategy.cp=1")
        if plan.prepared is None:
            kinds = ("treadle:text", "treadle:hub", "treadle:chat")  # No need to prepare these.
            if plan.config.tree["data"].get("_plugin_") in kinds:
                yield Finding("error", "data", _NEEDS_PAIRS, "data=pairs")
            return
        samples = plan.samples("train")
        for source in samples.sources().values() or [samples]:
            if len(source) and "side" not in source[0].extras:
                yield Finding("error", "data", _NEEDS_PAIRS, "data=pairs")

    def window(self, seq_len: int) -> Window:
        return Window(seq_len + 1, overlap=1)

    def example(
        self, sample: Sample, seq_len: int, codec: Codec, rng: np.random.Generator
    ) -> Example:
        """Only the first position of each pair has a weight, so that a step averages over pairs."""
        if "side" not in sample.extras:
            raise Refused(f"data: {_NEEDS_PAIRS}")
        example = next_token_example(sample, seq_len, isolate=True)
        firsts = sample.starts[::2]  # The sides alternate.
        weights = np.zeros(seq_len, np.float32)
        weights[firsts] = 1
        is_rejected = np.zeros(seq_len + 1, np.int8)
        is_rejected[: len(sample.tokens)] = sample.extras["side"][: len(sample.tokens)]
        extras = {
            # 1 for a target in a chosen reply, -1 in a rejected one, and 0 elsewhere.
            "sign": (example.weights * (1 - 2 * is_rejected[1:])).astype(np.int8),
            "pair": firsts[np.searchsorted(firsts, np.arange(seq_len), side="right") - 1],
        }
        return replace(example, weights=weights, extras=extras, bytes=0)

    def metric_names(self) -> Collection[str]:
        return ("accuracy", "margin", "chosen_reward")

    def frozen_models(self) -> Mapping[str, Model | None]:
        return {"reference": None}

    def read_frozen(self, name: str, head: Head, hidden: Tensor, batch: Batch) -> Tensor:
        return _log_probs_of_replies(head, hidden, batch)

    def terms(self, head: Head, hidden: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        import torch

        log_probs = _log_probs_of_replies(head, hidden, batch)
        rewards = self.beta * (log_probs - batch.frozen["reference"])
        sign, pair = batch.extras["sign"], batch.extras["pair"]
        # Each pair's sums are put at its first position, which is where its weight is.
        margins = torch.zeros_like(rewards).scatter_add(1, pair, rewards * sign)
        chosen = torch.zeros_like(rewards).scatter_add(1, pair, rewards * (sign > 0))
        losses = -torch.nn.functional.logsigmoid(margins)
        metrics = {"accuracy": (margins.sign() + 1) / 2, "margin": margins, "chosen_reward": chosen}
        totals = {name: (values * batch.weights).sum() for name, values in metrics.items()}
        return (losses * batch.weights).sum(), totals


def _log_probs_of_replies(head: Head, hidden: Tensor, batch: Batch) -> Tensor:
    """(sequences, tokens), with 0 outside the replies, where no logits are worked out."""
    in_reply = batch.extras["sign"] != 0
    log_probs = head.log_probs(hidden[in_reply], batch.targets[in_reply])
    return log_probs.new_zeros(in_reply.shape).masked_scatter(in_reply, log_probs)
