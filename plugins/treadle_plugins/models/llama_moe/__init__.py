"""The `llama_moe` model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from pydantic import Field

from treadle import Codec, Finding, Plan, Refused, Weights
from treadle_plugins.models.huggingface.config_reader import ConfigReader
from treadle_plugins.models.huggingface.names import Names
from treadle_plugins.models.huggingface.pretrained import Size
from treadle_plugins.models.huggingface.source import CONFIG
from treadle_plugins.models.llama import Llama
from treadle_plugins.models.llama_moe import hf_config
from treadle_plugins.models.llama_moe.hf_names import NAMES
from treadle_plugins.models.llama_moe.mixture import Balancing, Mixture

if TYPE_CHECKING:
    from treadle.nn import Network
    from treadle_plugins.models.llama.network import LlamaNetwork, LlamaShape
    from treadle_plugins.models.llama_moe.network import LlamaMoeNetwork

Count = Annotated[int, Field(ge=0)]
Strength = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(kw_only=True)
class LlamaMoE(Llama):
    """A Llama whose feed-forward layers are mixtures of experts. No token is ever dropped.

    `pretrained` takes Qwen3-MoE, Mixtral and this model's own exports. The defaults below are for a
    model from scratch: a pretrained one has its own.
    """

    qk_norm: bool | None = None
    """Whether each head's queries and keys are normalised. The default is true."""
    experts: Annotated[int, Field(ge=2)] | None = None
    """The experts in a layer that its router chooses among. The default is 8."""
    active: Size | None = None
    """How many of them a token uses. The default is 2."""
    expert_ffn: Size | None = None
    """An expert's inner size. By default a token's experts, shared ones too, add up to `ffn`."""
    shared: Count | None = None
    """Further experts that every token uses. The default is 0."""
    dense_layers: Count | None = None
    """How many of the first blocks have a plain feed-forward layer of `ffn`. The default is 0."""
    scores: Literal["softmax", "sigmoid"] | None = None
    """How a router scores its experts. The default is `softmax`, as in Qwen3-MoE, or with shared
    experts or balancing by bias `sigmoid`, as in DeepSeek-V3."""
    balance: Literal["loss", "bias", "none"] = "loss"
    """What keeps the experts evenly used: an auxiliary loss, or a bias on the routers' choice. Both
    go by the counts of the whole last step."""
    balance_weight: Strength = 0.03
    """For `loss`, its weight. Unweighted it is 1 if the load is even, as a mean over the layers."""
    bias_rate: Strength = 1e-3
    """For `bias`, how far each step moves an expert's bias."""

    def _network(self, shape: LlamaShape, seq_len: int) -> LlamaNetwork:
        from treadle_plugins.models.llama_moe.network import LlamaMoeNetwork

        mixture = self._read_mixture() if self.pretrained else self._new_mixture(shape)
        balancing = Balancing(
            loss_weight=self.balance_weight if self.balance == "loss" else 0.0,
            bias_rate=self.bias_rate if self.balance == "bias" else 0.0,
        )
        return LlamaMoeNetwork(shape, mixture, balancing, seq_len)

    def _new(self, vocab_size: int) -> LlamaShape:
        return dataclasses.replace(super()._new(vocab_size), qk_norm=self.qk_norm is not False)

    def _new_mixture(self, shape: LlamaShape) -> Mixture:
        experts, active, shared = self.experts or 8, self.active or 2, self.shared or 0
        if active > experts:
            raise Refused(
                f"model.active: a token can't use {active} of {experts} experts. "
                f"Try: model.active={max(1, experts // 4)}"
            )
        if (self.dense_layers or 0) >= shape.layers:
            raise Refused(
                f"model.dense_layers: {self.dense_layers} leaves none of the {shape.layers} layers "
                f"for experts. Try: model.dense_layers={min(1, shape.layers - 1)}"
            )
        return Mixture(
            experts=experts,
            active=active,
            expert_ffn=self.expert_ffn or -(-shape.ffn // (8 * (active + shared))) * 8,
            shared=shared,
            dense_layers=tuple(range(self.dense_layers or 0)),
            scores=self._new_scores,
            normalize=active > 1,  # A lone weight would always be 1, and its router learn nothing.
        )

    @property
    def _new_scores(self) -> Literal["softmax", "sigmoid"]:
        return self.scores or ("sigmoid" if self.shared or self.balance == "bias" else "softmax")

    def _read_mixture(self) -> Mixture:
        mixture = self._stored(self._stored_rows())[1]
        fixed = ("experts", "active", "expert_ffn", "shared", "scores")
        stored = {name: getattr(mixture, name) for name in fixed}
        self._refuse_contradictions(**stored, dense_layers=len(mixture.dense_layers))
        return mixture

    def _stored_shape(self, vocab_size: int) -> LlamaShape:
        return self._stored(vocab_size)[0]

    def _stored(self, vocab_size: int) -> tuple[LlamaShape, Mixture]:
        if self._kind == "glm4_moe":  # Other GLM models than our exports are for `hf`.
            config = ConfigReader(self.pretrained_config(), f"the {CONFIG} of {self.pretrained}")
        else:
            config = self._reader("llama_moe")
        return hf_config.read(config, vocab_size, self.dropout, self.ignore_config)

    @property
    def _kind(self) -> str:
        """transformers' `model_type` for it."""
        if self._source:
            return str(self._source.config.get("model_type"))
        if self._new_scores == "sigmoid":
            return "glm4_moe"
        return "mixtral" if self.qk_norm is False else "qwen3_moe"

    @property
    def _names(self) -> Names:  # type: ignore[override]
        if self._kind not in NAMES:
            self._reader("llama_moe")  # It refuses, and names the model that can read this one.
        return NAMES[self._kind]

    def check(self, plan: Plan) -> Iterator[Finding]:
        yield from super().check(plan)
        network = cast("LlamaMoeNetwork", plan.network)
        shape, mixture = network.shape, network.mixture
        if lacking := hf_config.lacks(self._kind, shape, mixture, self.balance == "bias"):
            level: Any = "error" if "export" in plan.run.stages else "warning"
            message = (
                f"it can't be exported: transformers' {self._kind} has no place for {lacking}."
            )
            yield Finding(level, "model", message, self._exportable(mixture))
        if plan.hardware.kind == "cuda" and (shape.width % 8 or mixture.expert_ffn % 8):
            message = (
                "grouped matmuls need it and model.width to be multiples of 8, so the experts will "
                "run one by one, which is slow."
            )
            yield Finding("warning", "model.expert_ffn", message)
        if plan.precision == "fp8":
            message = "routers and routed experts stay in bf16. The other layers use FP8."
            yield Finding("note", "train.precision", message)
        if self.adapter is not None:
            message = "routers and routed experts are no linear layers: they stay as they are."
            yield Finding("note", "model.adapter", message)

    def _exportable(self, mixture: Mixture) -> str:
        """Overrides after which it can be exported."""
        if self._kind == "glm4_moe":
            return "model.window=null"
        if self.pretrained:
            return "model.balance=loss"
        if mixture.shared or self.balance == "bias":
            return "model.scores=sigmoid model.window=null"
        return "model.qk_norm=true"

    def starting_weights(self, network: Network, codec: Codec) -> Weights | None:
        if (read := super().starting_weights(network, codec)) is None:
            return None
        stored = self._names.links(network)
        return lambda name: read(name) if name in stored else None

    def export(self, network: Network, weights: Weights, codec: Codec, folder: Path) -> None:
        network = cast("LlamaMoeNetwork", network)
        # Whatever `balance` is now, a parent run may have left a bias.
        biases = (weights(f"blocks.{layer}.router.bias") for layer in network.routed_layers)
        has_bias = any(bias is not None and bias.any() for bias in biases)
        if lacking := hf_config.lacks(self._kind, network.shape, network.mixture, has_bias):
            raise Refused(
                f"model: it can't be exported: transformers' {self._kind} has no place for "
                f"{lacking}. `treadle eval` and `treadle generate` take the run itself."
            )
        super().export(network, weights, codec, folder)

    def _config(self, network: Network) -> dict[str, Any]:
        network = cast("LlamaMoeNetwork", network)
        return hf_config.write(self._kind, network.shape, network.mixture)
