"""A mixture of experts in transformers' terms: Qwen3-MoE, Mixtral and GLM-4-MoE."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from treadle_plugins.models.huggingface.config_reader import ConfigReader
from treadle_plugins.models.llama import hf_config as dense
from treadle_plugins.models.llama_moe.mixture import Mixture

if TYPE_CHECKING:
    from treadle_plugins.models.llama.network import LlamaShape


def read(
    config: ConfigReader, vocab_size: int, dropout: float | None, ignored: Collection[str]
) -> tuple[LlamaShape, Mixture]:
    kind, layers = config.take("model_type"), config.size("num_hidden_layers")
    mixture = _READERS[kind](config, layers)
    if mixture.active > mixture.experts:
        config.invalid("num_experts_per_tok", f"at most the {mixture.experts} experts")
    for key in ("output_router_logits", "router_aux_loss_coef"):  # Balancing is the recipe's.
        config.take(key)
    qk_norm = kind == "glm4_moe" and config.flag("use_qk_norm", False)
    shape = dense.read_shape(config, vocab_size, dropout, ignored)[0]
    return dataclasses.replace(shape, qk_norm=shape.qk_norm or qk_norm), mixture


def _read_qwen(config: ConfigReader, layers: int) -> Mixture:
    listed, every = config.take("mlp_only_layers", []), config.size("decoder_sparse_step", 1)
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        config.invalid("mlp_only_layers", "a list of layers' numbers")
    dense_layers = tuple(i for i in range(layers) if i in listed or (i + 1) % every)
    if len(dense_layers) == layers:
        config.unimplemented("mlp_only_layers" if listed else "decoder_sparse_step")
    return Mixture(
        experts=config.size("num_local_experts", config.size("num_experts", 128)),
        active=config.size("num_experts_per_tok", 8),
        expert_ffn=config.size("moe_intermediate_size", 768),
        shared=0,
        dense_layers=dense_layers,
        scores="softmax",
        normalize=config.flag("norm_topk_prob", False),
    )


def _read_mixtral(config: ConfigReader, layers: int) -> Mixture:
    config.choice("router_jitter_noise", 0)
    return Mixture(
        experts=config.size("num_local_experts", config.size("num_experts", 8)),
        active=config.size("num_experts_per_tok", 2),
        expert_ffn=config.size("intermediate_size"),
        shared=0,
        dense_layers=(),
        scores="softmax",
        normalize=True,
    )


def _read_glm(config: ConfigReader, layers: int) -> Mixture:
    """As `write` has it. The published GLM models rotate only half of each head."""
    rope = config.section("rope_parameters")
    if rope.take("partial_rotary_factor", config.take("partial_rotary_factor")) != 1:
        config.unimplemented("partial_rotary_factor")
    for key in ("n_group", "topk_group", "routed_scaling_factor"):
        config.choice(key, 1)
    for key in ("num_nextn_predict_layers", "num_mtp_layers"):  # Their weights would be refused.
        config.take(key)
    shared, first = config.take("n_shared_experts", 1), config.take("first_k_dense_replace", 1)
    if type(shared) is not int or shared < 0:
        config.invalid("n_shared_experts", "a whole number")
    if type(first) is not int or not 0 <= first < layers:
        config.invalid("first_k_dense_replace", f"a whole number below the {layers} layers")
    return Mixture(
        experts=config.size("n_routed_experts", 128),
        active=config.size("num_experts_per_tok", 8),
        expert_ffn=config.size("moe_intermediate_size", 1408),
        shared=shared,
        dense_layers=tuple(range(first)),
        scores="sigmoid",
        normalize=config.flag("norm_topk_prob", True),
    )


_READERS = {"qwen3_moe": _read_qwen, "mixtral": _read_mixtral, "glm4_moe": _read_glm}


def lacks(kind: str, shape: LlamaShape, mixture: Mixture, has_bias: bool) -> str | None:
    """What this architecture can't express of the model, if anything."""
    is_glm, is_mixtral = kind == "glm4_moe", kind == "mixtral"
    missing = {
        "shared experts": mixture.shared and not is_glm,
        "a router's bias": has_bias and not is_glm,
        "a window": shape.window and is_glm,
        "dense layers": mixture.dense_layers and is_mixtral,
        "a single active expert": not mixture.normalize and is_mixtral,
    }
    return next((what for what, is_missing in missing.items() if is_missing), None)


def write(kind: str, shape: LlamaShape, mixture: Mixture) -> dict[str, Any]:
    assert shape.max_positions is not None
    config = dense.write_shape(shape, kind, shape.max_positions)
    config["num_experts_per_tok"] = mixture.active
    if kind == "mixtral":
        sizes = {"num_local_experts": mixture.experts, "intermediate_size": mixture.expert_ffn}
        return config | sizes
    config |= {"moe_intermediate_size": mixture.expert_ffn, "norm_topk_prob": mixture.normalize}
    if kind == "qwen3_moe":
        layers = {"mlp_only_layers": list(mixture.dense_layers), "decoder_sparse_step": 1}
        return config | {"num_experts": mixture.experts} | layers
    return config | {
        "n_routed_experts": mixture.experts,
        "n_shared_experts": mixture.shared,
        "first_k_dense_replace": len(mixture.dense_layers),
        "use_qk_norm": shape.qk_norm,
        "partial_rotary_factor": 1.0,
        "rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": 1.0},
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "num_nextn_predict_layers": 0,
    }
