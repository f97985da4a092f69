"""Saves the tokenizer beside an exported model, set up to give the inputs that the model takes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle import Codec
from treadle_plugins.tokenizers.codec import JsonCodec

_LEARNED_POSITIONS = {"gpt2": "n_positions", "bert": "max_position_embeddings"}


def save_tokenizer(codec: Codec, folder: Path, config: Mapping[str, Any], causal: bool) -> None:
    """`config` is the model's. A tokenizer from another package is saved as it is."""
    if not isinstance(codec, JsonCodec):
        codec.save(folder)
        return
    definition = codec.definition if causal else codec.definition.for_encoder()
    settings = dict(definition.config)
    if key := _LEARNED_POSITIONS.get(config["model_type"]):
        settings["model_max_length"] = config[key]
    if (config.get("type_vocab_size") or 1) > 1:
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    replace(definition, config=settings).save(folder)
