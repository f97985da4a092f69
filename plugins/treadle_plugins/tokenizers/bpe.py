"""Byte-level BPE, trained from scratch."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from treadle import Codec
from treadle_plugins.tokenizers.byte_level import ALPHABET, SMALLEST_SIZE, SPECIAL_TOKENS, new_spec
from treadle_plugins.tokenizers.codec import JsonCodec
from treadle_plugins.tokenizers.definition import Definition
from treadle_plugins.tokenizers.framing import Framed
from treadle_plugins.tokenizers.sample_text import LONGEST_TOKEN, fitting_notes, passages


@dataclass(kw_only=True)
class BPE(Framed):
    """A byte-level BPE tokenizer in the manner of GPT-2's, trained on the training split."""

    fits: ClassVar[bool] = True

    vocab_size: Annotated[int, Field(ge=SMALLEST_SIZE)] = 32_768
    """The number of ids, with 256 bytes and five special tokens. A small corpus may give fewer."""
    sample_mb: Annotated[float, Field(gt=0)] = 32.0
    """How many megabytes of the training split to learn from."""

    def build(self, documents: Iterable[str]) -> Codec:
        import tokenizers

        texts = passages(documents)
        learner = tokenizers.Tokenizer(tokenizers.models.BPE())
        learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=self.vocab_size - len(SPECIAL_TOKENS),
            initial_alphabet=list(ALPHABET),
            min_frequency=2,
            max_token_length=LONGEST_TOKEN,
            show_progress=False,
        )
        learner.train_from_iterator(texts, trainer)
        spec = new_spec(Definition(json.loads(learner.to_str())).merges)
        definition = Definition(spec, dict(SPECIAL_TOKENS), end=SPECIAL_TOKENS["eos_token"])
        codec = JsonCodec(_with_spaced_mask(self.framed(definition)))
        codec.notes = fitting_notes(codec, texts, self.vocab_size)
        return codec

    def load(self, folder: Path) -> Codec:
        return JsonCodec(_with_spaced_mask(Definition.load(folder)))

    def estimate_size(self) -> int:
        return self.vocab_size

    def fit_bytes(self) -> int:
        return max(round(self.sample_mb * 1e6), 1)

    def fit_key(self) -> str:
        return repr(("bpe", self.vocab_size, self.bos, self.eos))


def _with_spaced_mask(definition: Definition) -> Definition:
    """In a prompt the mask takes the space before it, as did the word that it stands for."""
    mask = SPECIAL_TOKENS["mask_token"]
    added = [token | {"lstrip": token["content"] == mask} for token in definition.added]
    return replace(definition, spec={**definition.spec, "added_tokens": added}, unhashed=(mask,))
