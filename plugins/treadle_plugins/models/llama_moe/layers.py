"""A router, and the experts that it chooses among."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle.nn import Experts
from treadle_plugins.models.kernels import expert_feed_forward
from treadle_plugins.models.kernels.expert_ops import grouped_matmul, wide_linear
from treadle_plugins.models.llama_moe.mixture import Mixture


class Router(nn.Module):
    """It is no `nn.Linear`, so FP8 and adapters leave it alone. It computes in fp32."""

    bias: Tensor
    """Added to the scores to choose experts, but not to weigh them."""
    load: Tensor
    """Each expert's tokens in the last step, over the even share."""

    def __init__(self, width: int, mixture: Mixture) -> None:
        super().__init__()
        self.active, self.normalize = mixture.active, mixture.normalize
        self.softmax = mixture.scores == "softmax"
        self.weight = nn.Parameter(torch.empty(mixture.experts, width))
        self.register_buffer("bias", torch.empty(mixture.experts))
        self.register_buffer("load", torch.empty(mixture.experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's chosen experts, their weights, and its probabilities for all experts."""
        logits = wide_linear(x, self.weight)
        scores = logits.softmax(-1) if self.softmax else logits.sigmoid()
        chosen = (scores.detach() + self.bias).topk(self.active).indices
        weights = scores.gather(-1, chosen)
        if self.normalize:
            weights = _normalized(weights)
        return chosen, weights, scores if self.softmax else _normalized(scores)

    def counts(self, chosen: Tensor, probabilities: Tensor, counted: Tensor) -> Tensor:
        """How many of the `counted` tokens chose each expert, and then their summed entropy."""
        hits = torch.zeros_like(probabilities).scatter(-1, chosen, 1.0)
        entropy = torch.special.entr(probabilities.detach()).sum(-1, keepdim=True)
        return (torch.cat([hits, entropy], -1) * counted[..., None]).sum((0, 1))

    def imbalance(self, probabilities: Tensor, counted: Tensor) -> Tensor:
        """The auxiliary loss of each sequence. It is 1 if the load is even.

            mean over tokens t of: sum over experts e of load[e] · probabilities[t, e]

        This is Switch Transformer's loss, with the load of the whole last step. That of this step
        isn't known until its last micro-batch, and a micro-batch's own would depend on the layout.
        """
        return ((probabilities * self.load).sum(-1) * counted).mean(-1)


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


class GroupedLinear(nn.Module):
    """A linear layer for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))

    def forward(self, rows: Tensor, sizes: Tensor) -> Tensor:
        return grouped_matmul(rows, self.weight.mT, sizes)  # type: ignore[no-any-return]


class SwiGLUExperts(Experts):
    def __init__(self, width: int, mixture: Mixture) -> None:
        super().__init__(mixture.experts, mixture.active)
        self.gate_up = GroupedLinear(mixture.experts, width, 2 * mixture.expert_ffn)
        self.down = GroupedLinear(mixture.experts, mixture.expert_ffn, width)
        self.uses_fusion = expert_feed_forward.fills_tiles(self.down)

    def forward(self, rows: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
        if expert_feed_forward.suits(rows, self.gate_up, self.down):
            return expert_feed_forward.feed_forward(rows, weights, sizes, self.gate_up, self.down)
        gate, up = self.gate_up(rows, sizes).chunk(2, dim=-1)
        # Weighing before `down` joins SwiGLU's kernel, and backward then needs no output of `down`.
        inner = functional.silu(gate) * up * weights[:, None].to(rows.dtype)
        return self.down(inner, sizes)  # type: ignore[no-any-return]
