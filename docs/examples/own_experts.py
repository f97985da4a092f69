"""A mixture of experts of your own, which `strategy.ep` and `strategy.pp` can divide."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle import Model, conf
from treadle.nn import Attention, Batch, Experts, Output, Staged, Structure, attention_mask, padded
from treadle_recipes.quickstart import recipe as quickstart


@dataclass(kw_only=True)
class Switch(Model):
    """A decoder that sends each token to one expert in each block."""

    layers: int = 2
    width: int = 64
    experts: int = 4

    def build(self, vocab_size: int, seq_len: int) -> Staged:
        return SwitchNetwork(self, vocab_size, seq_len)


class GeluExperts(Experts):
    def __init__(self, count: int, width: int) -> None:
        super().__init__(count, active=1)
        self.up = nn.Parameter(torch.empty(count, 2 * width, width))
        self.down = nn.Parameter(torch.empty(count, width, 2 * width))

    def forward(self, rows: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
        # Under `strategy.ep`, these are only the experts that this rank holds.
        experts = zip(rows.split(sizes.tolist()), self.up, self.down, strict=True)
        outputs = [functional.gelu(own @ up.T) @ down.T for own, up, down in experts]
        return torch.cat(outputs) * weights[:, None]


class Block(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.attention_norm, self.experts_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention = Attention()
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = GeluExperts(experts, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, 2, -1)).unbind(2)
        x = x + self.attention(q, k, v, attention_mask(batch, self.attention)).flatten(2)

        tokens = self.experts_norm(x).flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).max(-1)
        order, sizes = chosen.argsort(stable=True), chosen.bincount(minlength=self.experts.count)
        outputs: Tensor = self.experts(tokens[order], weights[order], sizes)
        return x + outputs[order.argsort()].view_as(x)


class SwitchNetwork(Staged):
    entry = ("embedding", "positions")

    def __init__(self, model: Switch, vocab_size: int, seq_len: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(padded(vocab_size), model.width)
        self.positions = nn.Embedding(seq_len, model.width)
        self.blocks = nn.ModuleList(Block(model.width, model.experts) for _ in range(model.layers))
        self.norm = nn.RMSNorm(model.width)
        self.head = nn.Linear(model.width, padded(vocab_size), bias=False)
        self.structure = Structure(
            blocks=[f"blocks.{index}" for index in range(model.layers)],
            head="head",
            ties={"head.weight": "embedding.weight"},
            max_positions=seq_len,
        )

    def enter(self, batch: Batch) -> Tensor:
        x: Tensor = self.embedding(batch.tokens) + self.positions(batch.positions)
        return x

    def run_blocks(self, span: range, x: Tensor, batch: Batch) -> Output:
        for index in span:
            x = self.blocks[index](x, batch)
        return Output(x)

    def leave(self, x: Tensor, batch: Batch) -> Tensor:
        normed: Tensor = self.norm(x)
        return normed


recipe = quickstart.replace(model=conf(Switch)())
