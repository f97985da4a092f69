"""Gemma 2 and 3 in transformers' terms."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle_plugins.models.gemma import multimodal
from treadle_plugins.models.huggingface.config_reader import ConfigReader
from treadle_plugins.models.llama import hf_config as llama
from treadle_plugins.models.llama import hf_rope

if TYPE_CHECKING:
    from treadle_plugins.models.gemma.network import GemmaShape
    from treadle_plugins.models.llama.rope import Scaling

Rope: TypeAlias = "tuple[float, Scaling | None]"

NAMES = multimodal.TextNames(
    body=llama.NAMES.body,
    derived=(*llama.NAMES.derived, *multimodal.VISION),
    modules={
        **llama.NAMES.modules,
        "blocks.*.attention_out_norm": "model.layers.*.post_attention_layernorm",
        "blocks.*.ffn_norm": "model.layers.*.pre_feedforward_layernorm",
        "blocks.*.ffn_out_norm": "model.layers.*.post_feedforward_layernorm",
    },
)
NORM_EPS = 1e-6
LOCAL_ROPE_BASE = 10_000.0
_ACTIVATION = "gelu_pytorch_tanh"


@dataclass(frozen=True, kw_only=True)
class Version:
    """Its names, and what transformers assumes where its config is silent."""

    model_type: str
    architecture: str
    positions: int
    rope_base: float
    period: int
    """One block in this many has no window."""
    new_window: int
    """The window of a model from scratch."""
    qk_norm: bool = False
    attention_cap: float | None = None
    logit_cap: float | None = None


VERSIONS = {
    2: Version(
        model_type="gemma2", architecture="Gemma2ForCausalLM", positions=8192, rope_base=10_000.0,
        period=2, new_window=4096, attention_cap=50.0, logit_cap=30.0,
    ),
    3: Version(
        model_type="gemma3_text", architecture="Gemma3ForCausalLM", positions=131_072,
        rope_base=1e6, period=6, new_window=1024, qk_norm=True,
    ),
}  # fmt: skip


def every(period: int, layers: int) -> tuple[int, ...]:
    """The last layer of each period."""
    return tuple(range(period - 1, layers, period))


def read_shape(
    config: ConfigReader, vocab_size: int, dropout: float | None, ignored: Collection[str]
) -> GemmaShape:
    from treadle_plugins.models.gemma.network import GemmaShape

    number = 2 if config.take("model_type") == "gemma2" else 3
    version = VERSIONS[number]
    layers = config.size("num_hidden_layers", 26)
    positions = config.size("max_position_embeddings", version.positions)
    if number == 2:
        rope, local_rope = hf_rope.read(config, version.rope_base, positions, ignored), None
        period = version.period
    else:
        rope, local_rope = _read_two_ropes(config, positions, ignored)
        period = config.size("sliding_window_pattern", version.period)
        config.choice("attn_logit_softcapping", None)  # transformers would overlook it.
    full_layers = llama.read_full_layers(config, layers)
    shape = GemmaShape(
        version=number,
        vocab_size=vocab_size,
        layers=layers,
        width=config.size("hidden_size", 2304),
        heads=config.size("num_attention_heads", 8),
        kv_heads=config.size("num_key_value_heads", 4),
        head_width=config.size("head_dim", 256),
        ffn=config.size("intermediate_size", 9216),
        tied=config.flag("tie_word_embeddings", True),
        rope_base=rope[0],
        rope_scaling=rope[1],
        local_rope=local_rope,
        norm_eps=config.number("rms_norm_eps", NORM_EPS),
        qk_norm=version.qk_norm,
        dropout=config.dropout(["attention_dropout"], 0.0, dropout),
        max_positions=positions,
        window=config.size("sliding_window", 4096),
        full_layers=every(period, layers) if full_layers is None else full_layers,
        score_divisor=config.size("query_pre_attn_scalar", 256),
        attention_cap=config.optional_number("attn_logit_softcapping", version.attention_cap),
        logit_cap=config.optional_number("final_logit_softcapping", version.logit_cap),
    )
    llama.check_heads(config, shape)
    config.choice("hidden_activation", _ACTIVATION)
    for key in ("attention_bias", "use_bidirectional_attention"):
        config.choice(key, False)
    # Published configs have these, and transformers computes nothing from them.
    for key in ("cache_implementation", "hidden_act", "sliding_window_size"):
        config.take(key)
    config.take("_sliding_window_pattern")
    config.finish(ignored)
    return shape


def _read_two_ropes(
    config: ConfigReader, positions: int, ignored: Collection[str]
) -> tuple[Rope, Rope]:
    """Gemma 3's: for the blocks without a window, and for those with one."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    full, sliding = new.section("full_attention"), new.section("sliding_attention")
    new.finish(ignored)
    base = full.number("rope_theta", config.number("rope_theta", VERSIONS[3].rope_base))
    local_base = config.number("rope_local_base_freq", LOCAL_ROPE_BASE)
    full = old if config.take("rope_scaling") else full
    for section in (full, sliding):
        section.choice("truncate", True)  # transformers would overlook it.
    return (
        hf_rope.read_section(full, base, positions, ignored),
        hf_rope.read_section(sliding, local_base, positions, ignored),
    )


def write_shape(shape: GemmaShape) -> dict[str, Any]:
    assert shape.max_positions is not None
    version, rope = VERSIONS[shape.version], hf_rope.write(shape.rope_base, shape.rope_scaling)
    if shape.local_rope:
        base, scaling = shape.local_rope
        rope["rope_local_base_freq"] = base
        rope["rope_parameters"] = {
            "full_attention": rope["rope_parameters"],
            "sliding_attention": hf_rope.section(scaling) | {"rope_theta": base},
        }
    return {
        "architectures": [version.architecture],
        "model_type": version.model_type,
        "hidden_activation": _ACTIVATION,
        **llama.write_sizes(shape, shape.max_positions),
        **rope,
        "sliding_window": shape.window,
        "layer_types": llama.layer_types(shape),
        "query_pre_attn_scalar": shape.score_divisor,
        "attn_logit_softcapping": shape.attention_cap,
        "final_logit_softcapping": shape.logit_cap,
    }
