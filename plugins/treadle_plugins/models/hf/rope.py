"""Rotary positions in a config: transformers 5 reads `rope_parameters`, and 4 other keys."""

from collections.abc import Mapping
from typing import Any

_OLD_NAMES = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "gpt_neox_japanese": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "gemma3_text": {"local_theta": "rope_local_base_freq"},
    "gemma3n_text": {"local_theta": "rope_local_base_freq"},
    "modernbert": {"rope_theta": "global_rope_theta", "local_theta": "local_rope_theta"},
    "modernbert-decoder": {"rope_theta": "global_rope_theta", "local_theta": "local_rope_theta"},
}
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")


def old_spelling(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that tell transformers 4 what the `rope_parameters` of `config` say."""
    rope, kind = config.get("rope_parameters"), config["model_type"]
    if not rope:
        return {}
    names, found = _OLD_NAMES.get(kind, {}), {}
    if "rope_theta" not in rope:  # There is a set for each type of layer.
        if "local_theta" in names:
            found["local_theta"] = rope["sliding_attention"]["rope_theta"]
        elif kind != "olmo3":
            return {}  # The model is newer than transformers 4.
        rope = rope["full_attention"]
    found |= {key: rope[key] for key in _BESIDE_SCALING if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in _BESIDE_SCALING}
    if (rope_type := scaling.get("rope_type", "default")) == "default":
        found["rope_scaling"] = None
    elif kind == "phi3":  # It allows just these three keys.
        factors = {key: scaling[key] for key in ("short_factor", "long_factor")}
        found["rope_scaling"] = {"type": rope_type, **factors}
    else:
        found["rope_scaling"] = scaling
    return {names.get(key, key): value for key, value in found.items()}


def overridden(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`stored` with `given`. Where the two spell a setting differently, `given` still wins."""
    settings = {**stored, **given}
    if "rope_parameters" in given and "rope_scaling" not in given:
        settings.pop("rope_scaling", None)
    for section in ("rope_parameters", "rope_scaling"):
        if section not in given and "rope_theta" in (settings.get(section) or {}):
            newer = {key: given[key] for key in _BESIDE_SCALING if key in given}
            settings[section] = settings[section] | newer
    if given.get("rope_scaling") and "rope_theta" in (old := settings.get("rope_parameters") or {}):
        kept = {key: old[key] for key in _BESIDE_SCALING if key in old}
        settings["rope_scaling"] = kept | given["rope_scaling"]
    return settings
