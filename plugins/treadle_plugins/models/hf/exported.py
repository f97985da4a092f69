"""The config.json of an export, spelt so that transformers 4 and 5 read the same model from it."""

import copy
from typing import Any

from treadle_plugins.models.hf import rope


def exported_config(written: dict[str, Any], stored: dict[str, Any], config: Any) -> dict[str, Any]:
    """What transformers 5 has `written` of `config`, with the `stored` settings that still hold."""
    before = type(config).from_dict(copy.deepcopy(stored)).to_dict() if stored else {}
    changed = {key for key, value in config.to_dict().items() if before.get(key) != value}
    aliases = type(config).attribute_map
    kept = {key: value for key, value in stored.items() if aliases.get(key, key) not in changed}
    old_rope = rope.old_spelling(written)
    if "rope_parameters" in changed or stored.get("rope_parameters"):
        kept |= old_rope
    of_weights = {key: written[key] for key in ("architectures", "dtype")}
    of_weights["torch_dtype"] = written["dtype"]
    return written | old_rope | _old_names(config) | kept | of_weights


def _old_names(config: Any) -> dict[str, Any]:
    """Besides RoPE's, the settings that transformers 4 needs and 5 no longer writes."""
    if config.model_type == "qwen3_moe":
        return {"num_experts": config.num_experts}
    if config.model_type == "longcat_flash":
        return {"num_hidden_layers": config.num_hidden_layers}
    if config.model_type.startswith("modernbert"):
        period = [*config.layer_types, "full_attention"].index("full_attention", 1)
        return {"global_attn_every_n_layers": period}
    return {}
