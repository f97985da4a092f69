"""The text model inside a Gemma 3 that also sees images, as those from 4B up are published."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle import Refused
from treadle_plugins.models.huggingface.names import Names
from treadle_plugins.models.huggingface.source import CONFIG, KEY, Source, read_json, write_json

VISION = ("model.vision_tower.*", "model.multi_modal_projector.*")

# Published configs leave out what transformers assumes.
_ASSUMED = {"model_type": "gemma3_text", "vocab_size": 262_208}
_OF_THE_WHOLE = (
    "bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config",
)  # fmt: skip


class TextSource(Source):
    """Its `config` is that of the text model."""

    @cached_property
    def _whole(self) -> dict[str, Any]:
        return read_json(self._described_in / CONFIG)

    @property
    def has_vision(self) -> bool:
        return self._whole.get("model_type") == "gemma3"

    @cached_property
    def config(self) -> dict[str, Any]:
        if not self.has_vision:
            return self._whole
        if not isinstance(text := self._whole.get("text_config"), dict):
            raise Refused(f"{KEY}: the {CONFIG} of {self.name} needs a text_config.")
        shared = {k: self._whole[k] for k in _OF_THE_WHOLE if self._whole.get(k) is not None}
        return _ASSUMED | text | shared

    def save(self, folder: Path) -> None:
        super().save(folder)
        write_json(folder / CONFIG, self._whole)


class TextNames(Names):
    def current(self, stored: str) -> str:
        """Files have `language_model.model.layers`, or `model.language_model.layers`."""
        return super().current(re.sub(r"^(model\.)?language_model\.", "", stored))


def name_in_whole(name: str) -> str:
    """What transformers calls a layer of the text model, once it has loaded the whole."""
    return re.sub(r"^model\.", "model.language_model.", name)
