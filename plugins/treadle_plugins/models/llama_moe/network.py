"""The Llama family's network, with mixtures of experts for feed-forward layers."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor, nn

from treadle.nn import AttentionMask, Batch, Fused, Output, Structure
from treadle_plugins.models.kernels.expert_ops import mix
from treadle_plugins.models.kernels.feed_forward_ops import feed_forward
from treadle_plugins.models.kernels.norm_ops import branch
from treadle_plugins.models.llama.network import AttentionBlock, LlamaNetwork, LlamaShape
from treadle_plugins.models.llama_moe.balancing import RouterBalancer
from treadle_plugins.models.llama_moe.layers import Router, SwiGLUExperts
from treadle_plugins.models.llama_moe.mixture import Balancing, Mixture

_LOSS = "balance_loss"


class SharedExperts(nn.Module):
    """Every token uses them all, so they are one wide SwiGLU."""

    def __init__(self, shape: LlamaShape, mixture: Mixture) -> None:
        super().__init__()
        self.ffn = ffn = mixture.shared * mixture.expert_ffn
        groups = math.gcd(shape.kv_heads, ffn)
        self.fused = Fused((ffn // groups,) * 2, groups)
        self.gate_up = nn.Linear(shape.width, 2 * ffn, bias=False)
        self.down = nn.Linear(ffn, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return feed_forward(x, self.gate_up, self.down, self.fused.sizes[0])


class MixtureBlock(AttentionBlock):
    def __init__(self, shape: LlamaShape, mixture: Mixture, layer: int) -> None:
        super().__init__(shape, layer)
        self.router = Router(shape.width, mixture)
        self.experts = SwiGLUExperts(shape.width, mixture)
        self.shared = SharedExperts(shape, mixture) if mixture.shared else None
        self.own_tokens = nn.Identity()
        """Under tensor parallelism a rank routes only its part of each sequence."""

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: AttentionMask, counted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Its counts are returned and not stored, so recomputation can't add them twice."""
        x, normed = branch(x, self.attention_norm)
        x = x + self.attend(normed, cos, sin, mask)
        x, normed = branch(x, self.ffn_norm)
        chosen, weights, probabilities = self.router(normed)
        by_token = (each.flatten(0, 1) for each in (normed, chosen, weights))
        x = x + mix(self.experts, *by_token).view_as(x)
        if self.shared is not None:
            x = x + self.shared(normed)
        counted = self.own_tokens(counted)
        counts = self.router.counts(chosen, probabilities, counted)
        return x, counts, self.router.imbalance(probabilities, counted)


class LlamaMoeNetwork(LlamaNetwork):
    def __init__(
        self, shape: LlamaShape, mixture: Mixture, balancing: Balancing, seq_len: int
    ) -> None:
        self.mixture, self.balancing = mixture, balancing
        super().__init__(shape, seq_len)
        self.routed_layers = [i for i in range(shape.layers) if i not in mixture.dense_layers]
        self.structure = self._with_experts(self.structure)

    def new_block(self, layer: int) -> AttentionBlock:
        if layer in self.mixture.dense_layers:
            return super().new_block(layer)
        return MixtureBlock(self.shape, self.mixture, layer)

    def _with_experts(self, dense: Structure) -> Structure:
        """Tensor parallelism divides attention and the dense and shared layers, not the experts."""
        shape, mixture = self.shape, self.mixture
        fused = {
            "blocks.*.qkv": shape.qkv,
            "blocks.*.experts.gate_up": Fused((mixture.expert_ffn,) * 2),
        }
        tp = {name: dense.tp[name] for name in ("embedding", "blocks.*.qkv", "blocks.*.out")}
        tp["blocks.*.own_tokens"] = "sequence"
        divides = {"model.heads": shape.heads, "model.kv_heads": shape.kv_heads}
        for layer in mixture.dense_layers:
            fused[f"blocks.{layer}.gate_up"] = shape.gate_up
            tp |= {f"blocks.{layer}.gate_up": "colwise", f"blocks.{layer}.down": "rowwise"}
            divides["model.ffn"] = shape.ffn
        if isinstance(shared := self.blocks[self.routed_layers[0]].shared, SharedExperts):
            fused["blocks.*.shared.gate_up"] = shared.fused
            tp |= {"blocks.*.shared.gate_up": "colwise", "blocks.*.shared.down": "rowwise"}
            divides["model.expert_ffn"] = shared.ffn
        # A token meets the router's row for each expert, and three matrices of each active one.
        routed = shape.width * (mixture.experts + 3 * mixture.active * mixture.expert_ffn)
        balancer = RouterBalancer(self.routed_layers, mixture, self.balancing)
        return dataclasses.replace(
            dense,
            fused=fused,
            tp=tp,
            tp_divides=divides,
            flops_per_token=(dense.flops_per_token or 0) + 6 * routed * len(self.routed_layers),
            metrics=[_LOSS, *balancer.names] if self.balancing.loss_weight else balancer.names,
            balancer=balancer,
        )

    def run_blocks(self, span: range, x: Tensor, batch: Batch) -> Output:
        counted, counts, imbalances = _not_padding(batch), {}, []
        for layer, (block, inputs) in zip(span, self.blocks_with_inputs(span, batch), strict=True):
            if isinstance(block, MixtureBlock):
                x, counts[f"blocks.{layer}"], imbalance = block(x, *inputs, counted)
                imbalances.append(imbalance)
            else:
                x = block(x, *inputs)
        losses = {}
        if imbalances and (weight := self.balancing.loss_weight):
            losses[_LOSS] = torch.stack(imbalances).sum(0) * (weight / len(self.routed_layers))
        return Output(x, losses, counts=counts)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        if name.endswith(".router.load"):
            tensor.fill_(1.0)
        else:
            super().initialize(name, tensor, generator)


def _not_padding(batch: Batch) -> Tensor:
    """1 for each token that counts. A prompt's tokens do: they have no weight, but a next token."""
    is_padding = (batch.weights == 0) & (batch.targets == 0)
    return ~is_padding * batch.real[:, None]
