"""The two configs of an export. They are the source's, except for what training changed."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from treadle import Codec
from treadle_plugins.models.huggingface.source import CONFIG, GENERATION, Source, write_json

CHANGES = "treadle_changes.json"

# These tell where the source was, or name files that an export lacks.
_STALE = ("_name_or_path", "auto_map", "transformers.js_config")
# Without a generation_config.json, transformers takes these from config.json.
_GENERATION_KEYS = (
    "bad_words_ids", "do_sample", "length_penalty", "max_length", "min_length",
    "no_repeat_ngram_size", "num_beams", "repetition_penalty", "suppress_tokens", "temperature",
    "top_k", "top_p", "typical_p",
)  # fmt: skip


def write_configs(
    folder: Path, config: Mapping[str, Any], source: Source | None, codec: Codec, causal: bool
) -> None:
    """Write `config`, the generation config and, for a pretrained model, what differs in them."""
    config = {key: value for key, value in config.items() if key not in _STALE}
    config["transformers_version"] = _version(config.get("transformers_version"))
    files = {CONFIG: config}
    if causal:
        files[GENERATION] = _generation_config(source, codec)
    for name, settings in files.items():
        write_json(folder / name, settings)
    if source is None:
        return
    before = {CONFIG: source.config, GENERATION: _stored_generation(source)}
    changes = {name: _differences(before[name], settings) for name, settings in files.items()}
    write_json(folder / CHANGES, {"format": 1, "changes": changes})
    for name, changed in changes.items():
        if said := [
            f"{key} ({_shown(old)} to {_shown(new)})" for key, (old, new) in changed.items()
        ]:
            logging.getLogger("treadle").info(
                f"Changed from the source's {name}: {', '.join(said)}."
            )


def token_ids(settings: Mapping[str, Any], source: Source | None, codec: Codec) -> dict[str, Any]:
    """The settings such as `eos_token_id`, so that they name the same tokens in `codec`."""
    own = {
        "bos_token_id": codec.special.start,
        "eos_token_id": codec.special.end,
        "pad_token_id": codec.special.pad,
    }
    if source is None:
        return own
    ids = {token: index for index, token in enumerate(codec.vocabulary() or ())}

    def renumbered(index: Any) -> int | None:
        if index in source.named_tokens:
            return ids.get(source.named_tokens[index])
        return index if isinstance(index, int) and index < codec.size else None

    found: dict[str, Any] = {}
    for key, value in settings.items():
        if key.endswith("_token_id") and value is not None:
            kept = [index for index in map(renumbered, _as_list(value)) if index is not None]
            if not kept:
                found[key] = own.get(key)
            else:
                found[key] = kept if isinstance(value, list) else kept[0]
    return found


def _stored_generation(source: Source) -> dict[str, Any]:
    return source.generation or {
        key: value
        for key, value in source.config.items()
        if value is not None and (key in _GENERATION_KEYS or key.endswith("_token_id"))
    }


def _generation_config(source: Source | None, codec: Codec) -> dict[str, Any]:
    """It stops where the source did, and at each token with which training ended a text."""
    settings = dict(_stored_generation(source)) if source else {}
    if source and settings.get("eos_token_id") is None:
        settings["eos_token_id"] = source.config.get("eos_token_id")
    settings |= token_ids(settings, source, codec)
    known = _as_list(settings["eos_token_id"])
    stops = list(dict.fromkeys([*codec.special.stops, *known, *_as_list(codec.special.end)]))
    if stops != known:
        settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        # With this, transformers 4 may make the generation config anew from config.json.
        settings.pop("_from_model_config", None)
    return settings


def _as_list(ids: Any) -> list[Any]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _version(stored: object) -> str:
    """transformers 4.57 warns falsely of a wrong pattern in the tokenizer of any other version."""
    try:
        if not Version("4.57.2") < Version(str(stored)) < Version("5.0.0"):
            return str(stored)
    except InvalidVersion:
        pass
    return "5.0.0"


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each setting of `old` that `new` changes or lacks, with both values."""
    keys = [*old, *(key for key in new if key.endswith("_token_id"))]
    return {
        key: (old.get(key), new.get(key))
        for key in keys
        if old.get(key) != new.get(key) and not key.startswith(("_", "transformers"))
    }


def _shown(value: object) -> str:
    return json.dumps(value)[:60]
