"""The Llama family in transformers' terms: Llama, Mistral, Qwen 2 and Qwen 3."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle_plugins.models.huggingface.config_reader import ConfigReader
from treadle_plugins.models.huggingface.names import Names
from treadle_plugins.models.llama import hf_rope

if TYPE_CHECKING:
    from treadle_plugins.models.llama.network import LlamaShape

NAMES = Names(
    modules={
        "embedding": "model.embed_tokens",
        "blocks.*.attention_norm": "model.layers.*.input_layernorm",
        "blocks.*.qkv": "model.layers.*.self_attn.{q,k,v}_proj",
        "blocks.*.q_norm": "model.layers.*.self_attn.q_norm",
        "blocks.*.k_norm": "model.layers.*.self_attn.k_norm",
        "blocks.*.out": "model.layers.*.self_attn.o_proj",
        "blocks.*.ffn_norm": "model.layers.*.post_attention_layernorm",
        "blocks.*.gate_up": "model.layers.*.mlp.{gate,up}_proj",
        "blocks.*.down": "model.layers.*.mlp.down_proj",
        "norm": "model.norm",
        "head": "lm_head",
    },
    body="model",
    derived=["*.rotary_emb.inv_freq"],
)


@dataclass(frozen=True, kw_only=True)
class Family:
    """A `model_type`'s class, and what transformers assumes where its config is silent."""

    architecture: str
    positions: int
    kv_heads: int | None = None
    head_width: int | None = None
    rope_base: float = 10_000.0
    norm_eps: float = 1e-6
    qkv_bias: bool = False
    qk_norm: bool = False
    window: int | None = 4096
    window_switch: bool = True
    """Whether there is a window only with `use_sliding_window`."""
    first_window_layer: int | None = None
    """The default of `max_window_layers`, where the family reads that."""


FAMILIES = {
    "glm4_moe": Family(
        architecture="Glm4MoeForCausalLM", positions=131_072, kv_heads=8, norm_eps=1e-5
    ),
    "llama": Family(architecture="LlamaForCausalLM", positions=2048),
    "mistral": Family(
        architecture="MistralForCausalLM", positions=131_072, kv_heads=8, window_switch=False
    ),
    "mixtral": Family(
        architecture="MixtralForCausalLM", positions=131_072, kv_heads=8, rope_base=1e6,
        norm_eps=1e-5, window=None, window_switch=False,
    ),
    "qwen2": Family(
        architecture="Qwen2ForCausalLM", positions=32_768, kv_heads=32, qkv_bias=True,
        first_window_layer=28,
    ),
    "qwen3": Family(
        architecture="Qwen3ForCausalLM", positions=32_768, kv_heads=32, head_width=128,
        qk_norm=True, first_window_layer=28,
    ),
    "qwen3_moe": Family(
        architecture="Qwen3MoeForCausalLM", positions=32_768, kv_heads=4, qk_norm=True
    ),
}  # fmt: skip
_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_shape(
    config: ConfigReader, vocab_size: int, dropout: float | None, ignored: Collection[str]
) -> tuple[LlamaShape, int | None]:
    """The shape, and its window. This finishes `config`, so take any further settings first."""
    from treadle_plugins.models.llama.network import LlamaShape

    kind = config.take("model_type")
    family = FAMILIES[kind]
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    layers = config.size("num_hidden_layers")
    positions = config.size("max_position_embeddings", family.positions)
    rope_base, rope_scaling = hf_rope.read(config, family.rope_base, positions, ignored)
    window, full_layers = _read_window(config, kind, layers)
    shape = LlamaShape(
        vocab_size=vocab_size,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", family.kv_heads or heads),
        head_width=config.size("head_dim", family.head_width or width // heads),
        ffn=config.size("intermediate_size"),
        tied=config.flag("tie_word_embeddings", False),
        rope_base=rope_base,
        rope_scaling=rope_scaling,
        norm_eps=config.number("rms_norm_eps", family.norm_eps),
        qkv_bias=family.qkv_bias,
        qk_norm=family.qk_norm,
        dropout=config.dropout(["attention_dropout"], 0.0, dropout),
        max_positions=positions,
        window=window,
        full_layers=full_layers,
    )
    check_heads(config, shape)
    config.choice("hidden_act", "silu", "swish")
    for key in ("attention_bias", "mlp_bias", "rope_interleaved", "use_mrope"):
        config.choice(key, False)
    for key in ("pretraining_tp", "is_llama_config", "is_decoder"):
        config.take(key)
    config.finish(ignored)
    return shape, window


def check_heads(config: ConfigReader, shape: LlamaShape) -> None:
    if shape.heads % shape.kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of the {shape.heads} heads")
    if shape.head_width % 2:
        config.invalid("head_dim", "even")


def _read_window(
    config: ConfigReader, kind: str, layers: int
) -> tuple[int | None, tuple[int, ...]]:
    """The window, and the layers that don't have it."""
    family = FAMILIES[kind]
    switched_on = config.flag("use_sliding_window", False) or not family.window_switch
    first = config.take("max_window_layers", family.first_window_layer)
    full = read_full_layers(config, layers)
    if kind == "llama" or not switched_on:
        config.take("sliding_window")
        return None, ()
    window = config.optional_size("sliding_window", family.window)
    if family.first_window_layer is not None and full is None:
        if type(first) is not int:
            config.invalid("max_window_layers", "a whole number")
        full = tuple(range(min(first, layers)))
    elif window and full and kind in ("mixtral", "qwen3_moe"):  # transformers would overlook them.
        config.unimplemented("layer_types")
    if window is None or len(full or ()) == layers:
        return None, ()
    return window, full or ()


def read_full_layers(config: ConfigReader, layers: int) -> tuple[int, ...] | None:
    """The layers without a window, if `layer_types` says."""
    if (kinds := config.take("layer_types")) is None:
        return None
    if not isinstance(kinds, list) or set(map(str, kinds)) - {_FULL, _SLIDING}:
        config.unimplemented("layer_types")
    if _SLIDING in kinds and len(kinds) != layers:
        config.invalid("layer_types", f"as long as the {layers} layers")
    return tuple(i for i in range(layers) if _SLIDING not in kinds or kinds[i] == _FULL)


def layer_types(shape: LlamaShape) -> list[str]:
    return [_SLIDING if shape.window_of(layer) else _FULL for layer in range(shape.layers)]


def write_shape(shape: LlamaShape, kind: str, positions: int) -> dict[str, Any]:
    return {
        "architectures": [FAMILIES[kind].architecture],
        "model_type": kind,
        "hidden_act": "silu",
        **write_sizes(shape, positions),
        **hf_rope.write(shape.rope_base, shape.rope_scaling),
        **_write_window(shape, FAMILIES[kind]),
    }


def write_sizes(shape: LlamaShape, positions: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_width,
        "intermediate_size": shape.ffn,
        "tie_word_embeddings": shape.tied,
        "rms_norm_eps": shape.norm_eps,
        "attention_dropout": shape.dropout,
        "max_position_embeddings": positions,
    }


def _write_window(shape: LlamaShape, family: Family) -> dict[str, Any]:
    if shape.window is None:
        return {}
    settings: dict[str, Any] = {"sliding_window": shape.window}
    if family.window_switch:
        settings["use_sliding_window"] = True
    if family.first_window_layer is not None:
        kinds = layer_types(shape)
        settings |= {"max_window_layers": kinds.index(_SLIDING), "layer_types": kinds}
    return settings
