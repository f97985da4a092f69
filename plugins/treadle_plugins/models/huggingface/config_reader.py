"""Reads a config.json so that no setting can be overlooked."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from treadle import Refused

# These say how a model was made, is loaded or generates: none changes what it computes.
_DESCRIPTIVE = """
    _attn_implementation_autoset _commit_hash _from_model_config _name_or_path _num_labels
    architectures attn_implementation bad_words_ids begin_suppress_tokens chunk_size_feed_forward
    classifier_dropout diversity_penalty do_sample dtype early_stopping
    encoder_no_repeat_ngram_size exponential_decay_length_penalty finetuning_task
    gradient_checkpointing id2label initializer_range label2id length_penalty max_length
    max_sequence_length min_length model_type no_repeat_ngram_size num_beam_groups num_beams
    num_labels num_return_sequences output_attentions output_hidden_states output_past
    output_scores prefix problem_type remove_invalid_values repetition_penalty return_dict
    return_dict_in_generate suppress_tokens task_specific_params temperature tf_legacy_loss
    tie_encoder_decoder tokenizer_class top_k top_p torch_dtype torchscript
    transformers.js_config transformers_version typical_p unsloth_fixed unsloth_version
    use_bfloat16 use_cache vocab_size
"""


class ConfigReader:
    """Take each setting by its kind, then call `finish`, which refuses any that is left."""

    def __init__(self, settings: Mapping[str, Any], where: str, prefix: str = "") -> None:
        self._settings, self._where, self._prefix = settings, where, prefix
        self._taken: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._settings

    def take(self, key: str, default: Any = None) -> Any:
        self._taken.add(key)
        return default if self._settings.get(key) is None else self._settings[key]

    def size(self, key: str, default: int | None = None) -> int:
        value = self.take(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            self.invalid(key, "a whole number above 0")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.take(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.invalid(key, "a number above 0")
        return float(value)

    def optional_number(self, key: str, default: float | None = None) -> float | None:
        """Null means none, and only a key that is absent has the default."""
        if self.take(key) is None:
            return None if key in self else default
        return self.number(key)

    def optional_size(self, key: str, default: int | None = None) -> int | None:
        """Null means none, and only a key that is absent has the default."""
        if self.take(key) is None:
            return None if key in self else default
        return self.size(key)

    def flag(self, key: str, default: bool) -> bool:
        if type(value := self.take(key, default)) is not bool:
            self.invalid(key, "true or false")
        return value

    def dropout(self, keys: Collection[str], default: float, given: float | None) -> float:
        """The one rate that stands for all of `keys`."""
        rates = {key: self.take(key, default) for key in keys}
        for key, rate in rates.items():
            if type(rate) not in (int, float) or not 0 <= rate < 1:
                self.invalid(key, "at least 0 and below 1")
        if given is None and len(set(rates.values())) > 1:
            listed = ", ".join(f"{key}={rate}" for key, rate in rates.items())
            raise Refused(
                f"model.dropout: {self._where} has several rates ({listed}), but this model has "
                f"one. Try: model.dropout={max(rates.values())}"
            )
        return float(max(rates.values())) if given is None else given

    def choice(self, key: str, *implemented: Any) -> Any:
        """One of `implemented`, of which the first is the default."""
        if (value := self.take(key, implemented[0])) not in implemented:
            self.unimplemented(key)
        return value

    def section(self, key: str) -> "ConfigReader":
        if not isinstance(settings := self.take(key, {}), dict):
            self.invalid(key, "an object")
        return ConfigReader(settings, self._where, f"{self._prefix}{key}.")

    def finish(self, ignored: Collection[str] = ()) -> None:
        if not self._prefix:
            self.choice("is_encoder_decoder", False)
            self.choice("add_cross_attention", False)
            self.choice("pruned_heads", {})
            self.take("cross_attention_hidden_size")
            if self.take("quantization_config"):
                raise Refused(
                    f"{self._said('quantization_config', False)}. Use unquantised weights."
                )
        known = {*self._taken, *_DESCRIPTIVE.split(), *ignored}
        left = [
            self._prefix + key
            for key, value in self._settings.items()
            if value is not None
            and not {key, self._prefix + key} & known
            and not key.endswith("_token_id")
        ]
        if left:
            raise Refused(
                f"model.pretrained: {self._where} sets {', '.join(left)}, which this model doesn't "
                "implement. Use model=hf or, if that changes nothing that the model computes, "
                f"model.ignore_config={','.join([*ignored, *left])}"
            )

    def unimplemented(self, key: str) -> NoReturn:
        raise Refused(
            f"{self._said(key)}, which this model doesn't implement. To run transformers' own "
            "code, use model=hf."
        )

    def invalid(self, key: str, expected: str) -> NoReturn:
        raise Refused(f"{self._said(key)}, but it must be {expected}.")

    def _said(self, key: str, with_value: bool = True) -> str:
        if self._settings.get(key) is None:
            return f"model.pretrained: {self._where} leaves out {self._prefix}{key}"
        value = f"={json.dumps(self._settings[key])[:80]}" if with_value else ""
        return f"model.pretrained: {self._where} sets {self._prefix}{key}{value}"
