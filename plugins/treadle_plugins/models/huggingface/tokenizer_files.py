"""Saves the tokenizer beside an exported model, set up to give the inputs that the model takes."""

import importlib.util
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle import Codec
from treadle_plugins.tokenizers.accelerator import PROBES
from treadle_plugins.tokenizers.codec import JsonCodec

_LEARNED_POSITIONS = {"gpt2": "n_positions", "bert": "max_position_embeddings"}
# For these, transformers runs the tokenizer.json that it finds. For `qwen2` and some others,
# version 5 keeps only its vocabulary, and splits text in the way of the model's own class.
_RUN_AS_WRITTEN = ("bert", "gpt2", "llama", "mistral", "qwen3")


def save_tokenizer(codec: Codec, folder: Path, config: Mapping[str, Any], causal: bool) -> None:
    """`config` is the model's. A tokenizer from another package is saved as it is."""
    if not isinstance(codec, JsonCodec):
        codec.save(folder)
        return
    definition = codec.definition if causal else codec.definition.for_encoder()
    settings = dict(definition.config)
    if key := _LEARNED_POSITIONS.get(config["model_type"]):
        settings["model_max_length"] = config[key]
    # Left to itself, transformers 4 gives token types, which `generate` refuses.
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    if (config.get("type_vocab_size") or 1) > 1:
        settings["model_input_names"].insert(1, "token_type_ids")
    replace(definition, config=settings).save(folder)
    if config["model_type"] not in _RUN_AS_WRITTEN and (folder / "config.json").is_file():
        _warn_of_other_ids(codec, folder, config["model_type"])


def _warn_of_other_ids(codec: Codec, folder: Path, model_type: str) -> None:
    advice = "Load it with PreTrainedTokenizerFast.from_pretrained, which gives those of training."
    log = logging.getLogger("treadle")
    if importlib.util.find_spec("transformers") is None:
        log.info(
            f"If the tokenizer is not {model_type}'s own, AutoTokenizer changes its ids. {advice}"
        )
        return
    import transformers

    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    if any(loaded.encode(text, add_special_tokens=False) != codec.encode(text) for text in PROBES):
        log.warning(
            f"For a {model_type} model, transformers' AutoTokenizer insists on "
            f"{type(loaded).__name__}, which gives other ids than this tokenizer. {advice}"
        )
