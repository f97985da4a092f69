"""The Llama family in transformers' terms: Llama, Mistral, Qwen 2 and Qwen 3."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from treadle_plugins.models.huggingface.config_reader import ConfigReader
from treadle_plugins.models.huggingface.names import Names

if TYPE_CHECKING:
    from treadle_plugins.models.llama.network import LlamaShape, RopeScaling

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

# By model_type: the class, and transformers' defaults for KV heads, head width and positions.
_FAMILIES = {
    "llama": ("LlamaForCausalLM", None, None, 2048),
    "mistral": ("MistralForCausalLM", 8, None, 131_072),
    "qwen2": ("Qwen2ForCausalLM", 32, None, 32_768),
    "qwen3": ("Qwen3ForCausalLM", 32, 128, 32_768),
}


def read_shape(
    config: ConfigReader, vocab_size: int, dropout: float | None, ignored: Collection[str]
) -> tuple[LlamaShape, int | None]:
    """The shape, and the sliding window if attention has one."""
    from treadle_plugins.models.llama.network import LlamaShape

    kind = config.take("model_type")
    _, kv_heads, head_width, positions = _FAMILIES[kind]
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    rope_base, rope_scaling = _read_rope(config, ignored)
    shape = LlamaShape(
        vocab_size=vocab_size,
        layers=config.size("num_hidden_layers"),
        width=width,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", kv_heads or heads),
        head_width=config.size("head_dim", head_width or width // heads),
        ffn=config.size("intermediate_size"),
        tied=config.flag("tie_word_embeddings", False),
        rope_base=rope_base,
        rope_scaling=rope_scaling,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        qkv_bias=kind == "qwen2",
        qk_norm=kind == "qwen3",
        dropout=config.dropout(["attention_dropout"], 0.0, dropout),
        max_positions=config.size("max_position_embeddings", positions),
    )
    if heads % shape.kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of the {heads} heads")
    if shape.head_width % 2:
        config.invalid("head_dim", "even")
    config.choice("hidden_act", "silu", "swish")
    for key in ("attention_bias", "mlp_bias", "rope_interleaved", "use_mrope"):
        config.choice(key, False)
    for key in ("pretraining_tp", "is_llama_config", "is_decoder", "max_window_layers"):
        config.take(key)
    window = _read_window(config, kind)
    config.finish(ignored)
    return shape, window


def _read_window(config: ConfigReader, kind: str) -> int | None:
    layers = config.take("layer_types", [])
    if not isinstance(layers, list) or set(map(str, layers)) - {
        "full_attention",
        "sliding_attention",
    }:
        config.unimplemented("layer_types")
    slides = config.flag("use_sliding_window", False) or kind == "mistral"
    if config.take("sliding_window") is None:  # Null means none, but absent means 4,096.
        return 4096 if slides and "sliding_window" not in config else None
    return config.size("sliding_window") if slides else None


def _read_rope(config: ConfigReader, ignored: Collection[str]) -> tuple[float, RopeScaling | None]:
    from treadle_plugins.models.llama.network import RopeScaling

    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    rope = old if config.take("rope_scaling") else new
    base = new.number("rope_theta", config.number("rope_theta", 10_000.0))
    base, scaling = rope.number("rope_theta", base), None
    for section in (config, rope):
        section.choice("partial_rotary_factor", 1)
    kinds = [rope.choice(key, "default", "llama3") for key in ("rope_type", "type")]
    if "llama3" in kinds:
        scaling = RopeScaling(
            factor=rope.number("factor"),
            low=rope.number("low_freq_factor"),
            high=rope.number("high_freq_factor"),
            original_length=rope.size("original_max_position_embeddings"),
        )
        if scaling.high <= scaling.low:
            rope.invalid("high_freq_factor", "above low_freq_factor")
    rope.finish(ignored)
    return base, scaling


def write_shape(shape: LlamaShape, kind: str, positions: int) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default"}
    if scaling := shape.rope_scaling:
        rope = {
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": scaling.low,
            "high_freq_factor": scaling.high,
            "original_max_position_embeddings": scaling.original_length,
        }
    return {
        "architectures": [_FAMILIES[kind][0]],
        "model_type": kind,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_width,
        "intermediate_size": shape.ffn,
        "hidden_act": "silu",
        "tie_word_embeddings": shape.tied,
        "rms_norm_eps": shape.norm_eps,
        "attention_dropout": shape.dropout,
        "max_position_embeddings": positions,
        # transformers 4 reads the first two, and 5 the last.
        "rope_theta": shape.rope_base,
        "rope_scaling": rope if scaling else None,
        "rope_parameters": rope | {"rope_theta": shape.rope_base},
    }
