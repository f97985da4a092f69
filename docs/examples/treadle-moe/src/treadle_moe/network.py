"""The network: plain torch, with no distributed code."""

import torch
from torch import Tensor, nn

from treadle.nn import (
    Attention,
    AttentionMask,
    Batch,
    Network,
    Output,
    Structure,
    attention_mask,
    padded,
)
from treadle_moe.model import MoE


class Experts(nn.Module):
    def __init__(self, width: int, count: int, active: int) -> None:
        super().__init__()
        self.active = active
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(count)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Its shapes change with each batch.
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mixture, and for each sequence its imbalance and its busiest expert's share."""
        probabilities = self.router(x).float().softmax(-1)
        choices = probabilities.topk(self.active).indices
        chosen = torch.zeros_like(probabilities).scatter(-1, choices, 1.0)
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            places = chosen[..., index].nonzero(as_tuple=True)
            if len(places[0]):
                gate = probabilities[..., index][places].to(x.dtype)
                mixed = mixed.index_put(places, gate[:, None] * expert(x[places]), accumulate=True)
        # Taken over a whole micro-batch, these would change with its size and with the layout.
        load = chosen.mean(1) / self.active
        imbalance = len(self.experts) * (load * probabilities.mean(1)).sum(-1)
        return mixed, imbalance, load.amax(-1)


class Block(nn.Module):
    def __init__(self, settings: MoE) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention = Attention()
        self.out = nn.Linear(width, width, bias=False)
        self.mixture_norm = nn.LayerNorm(width)
        self.mixture = Experts(width, settings.experts, settings.active)

    def forward(self, x: Tensor, mask: AttentionMask) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.out(self.attention(q, k, v, mask).flatten(2))
        mixed, imbalance, busiest = self.mixture(self.mixture_norm(x))
        return x + mixed, imbalance, busiest


class MoENetwork(Network):
    def __init__(self, settings: MoE, vocab_size: int, seq_len: int) -> None:
        super().__init__()
        self.balance = settings.balance
        blocks = [Block(settings) for _ in range(settings.layers)]
        self.embedding = nn.Embedding(padded(vocab_size), settings.width)
        self.positions = nn.Embedding(seq_len, settings.width)
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(settings.width)
        self.head = nn.Linear(settings.width, padded(vocab_size), bias=False)
        used = (4 + 4 * settings.active) * settings.width + settings.experts + 2 * seq_len
        self.structure = Structure(
            blocks=[f"blocks.{index}" for index in range(settings.layers)],
            head="head",
            ties={"head.weight": "embedding.weight"},
            max_positions=seq_len,
            flops_per_token=6 * settings.width * (settings.layers * used + padded(vocab_size)),
            metrics=["balance", "busiest_expert"],
        )

    def forward(self, batch: Batch) -> Output:
        attention = next(module for module in self.modules() if isinstance(module, Attention))
        mask = attention_mask(batch, attention)
        x = self.embedding(batch.tokens) + self.positions(batch.positions)
        imbalances, busiest = [], []
        for block in self.blocks:
            x, imbalance, share = block(x, mask)
            imbalances.append(imbalance)
            busiest.append(share)
        return Output(
            self.norm(x),
            losses={"balance": self.balance * torch.stack(imbalances).mean(0)},
            metrics={"busiest_expert": torch.stack(busiest).mean(0)},
        )
